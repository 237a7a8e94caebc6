"""`torch.compile(model, backend="hipfind")`. PyTorch finds this by its entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hipfind.torch.settings import TorchSettings, require_pytorch


def compile_graph(
    module: Any, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    require_pytorch()
    import torch
    from torch._inductor import config, list_mode_options
    from torch._inductor.compile_fx import compile_fx

    from hipfind.client.problems import allows_tf32
    from hipfind.torch import session
    from hipfind.torch.compiled.decompositions import Decompositions
    from hipfind.torch.compiled.instance_norms import as_group_norms
    from hipfind.torch.compiled.rewriting import ConstantsPass, FusingPass

    active = session.current() if session.is_enabled else session.start(TorchSettings.read())
    devices = {each.device for each in inputs if isinstance(each, torch.Tensor) and active.serves(each.device.type)}
    # Inductor's cache must not answer with a graph that was compiled under other settings, or while a service was down.
    is_working = all(active.router(device).is_working for device in devices)
    state = repr((active.settings, is_working, allows_tf32(torch.float32, True), torch.backends.cudnn.enabled))

    as_group_norms(module)
    patches = list_mode_options(mode) if mode and mode != "default" else {}
    patches = patches | {name.replace("-", "_"): setting for name, setting in (options or {}).items()}
    with config.patch(patches):
        decompositions = Decompositions()
        patches["joint_custom_pre_pass"] = FusingPass(decompositions, state, config.joint_custom_pre_pass)
        patches["post_grad_custom_pre_pass"] = ConstantsPass(config.post_grad_custom_pre_pass)
    return compile_fx(module, inputs, config_patches=patches, decompositions=decompositions)  # type: ignore[no-any-return]
