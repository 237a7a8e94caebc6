"""`torch.compile(model, backend="hipfind")`. PyTorch finds this through `entry_point.py`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hipfind.torch.settings import TorchSettings, require_pytorch


def compile_graph(
    module: Any,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    settings: TorchSettings | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's. The settings are by default those of `enable`, or else of the variables."""
    require_pytorch()
    from hipfind.torch.session import session_for

    settings = settings or TorchSettings.current()
    session = session_for(settings)
    session.warm_up()

    import torch
    from torch._dynamo.exc import RestartAnalysis, SkipFrame
    from torch._functorch import config as autograd_config
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx

    from hipfind.torch.compiled import rivalry
    from hipfind.torch.compiled.decompositions import Decompositions
    from hipfind.torch.compiled.instance_norms import as_group_norms
    from hipfind.torch.compiled.rewriting import ConstantsPass, FusingPass, HostTimePass
    from hipfind.torch.operations.flags import Flags, miopen_wants_channels_first

    # Inductor's cache must not answer with a graph that was compiled under other settings, or with older knowledge.
    state = repr(
        (settings.name, rivalry.generation(settings), session.stamp, Flags.now(), miopen_wants_channels_first())
    )

    users = list_mode_options(mode) if mode and mode != "default" else {}
    users = users | {name.replace("-", "_"): setting for name, setting in (options or {}).items()}
    compiled: Callable[..., Any]
    try:
        as_group_norms(module)
        with config.patch(users):
            decompositions = Decompositions()
            fusing = FusingPass(decompositions, session, state, config.joint_custom_pre_pass)
            constants = ConstantsPass(config.post_grad_custom_pre_pass)
            host_time = HostTimePass(session, config.post_grad_custom_post_pass)
        patches = users | {"joint_custom_pre_pass": fusing, "post_grad_custom_pre_pass": constants}
        patches["post_grad_custom_post_pass"] = host_time
        # With symbolic sizes the backward graph is compiled now anyway, but a fault would be put off until it runs.
        is_symbolic = any(isinstance(each, torch.SymInt) for each in inputs)
        with (
            session.compiling(),
            autograd_config.patch({"force_non_lazy_backward_lowering": True} if is_symbolic else {}),
        ):
            compiled = compile_fx(module, inputs, config_patches=patches, decompositions=decompositions)
    except (RestartAnalysis, SkipFrame):  # these are how Inductor talks to Dynamo
        raise
    except Exception as error:
        # Inductor traces the module anew, and caches the result as its own. If it fails too, the fault was not ours.
        compiled = compile_fx(module, inputs, config_patches=users)
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        session.warn(f"cannot rewrite a graph, and leaves it to Inductor ({cause})")
    return compiled
