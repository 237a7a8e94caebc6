"""Making `torch.compile` follow `enable`: its default back end becomes ours, and a model keeps its settings."""

from __future__ import annotations

import re
from functools import cache, wraps
from typing import Any

import torch

from hipfind.torch.backend import compile_graph
from hipfind.torch.settings import TorchSettings

_OUR_LAYERS = re.compile(r"conv(?!ert)|(batch|group|instance)_?norm", re.IGNORECASE)


@cache
def install() -> None:
    """`torch.compile` makes one of these two objects at once, and calls it for each graph."""
    inductor, named = torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper
    for wrapper in (inductor, named):
        _remember_settings(wrapper)
    plain_inductor, plain_named = inductor.__call__, named.__call__

    def call_inductor(self: Any, module: Any, inputs: Any, **more: Any) -> Any:
        settings = getattr(self, "hipfind_settings", None) or TorchSettings.enabled
        if settings and type(self) is inductor and _has_our_layers(module):
            return compile_graph(
                module, inputs, options=self.config | (more.get("config_patches") or {}), settings=settings
            )
        return plain_inductor(self, module, inputs, **more)

    def call_named(self: Any, module: Any, inputs: Any, **more: Any) -> Any:
        if self.compiler_fn is compile_graph and (settings := getattr(self, "hipfind_settings", None)):
            return compile_graph(module, inputs, **self.kwargs, settings=settings)
        return plain_named(self, module, inputs, **more)

    inductor.__call__, named.__call__ = call_inductor, call_named


def _remember_settings(wrapper: Any) -> None:
    """Dynamo reuses a graph for back ends that are equal, so they must differ where their settings do."""
    plain_init, plain_eq = wrapper.__init__, wrapper.__eq__

    @wraps(plain_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        plain_init(self, *args, **kwargs)
        is_ours = getattr(self, "compiler_fn", compile_graph) is compile_graph
        self.hipfind_settings = TorchSettings.enabled if is_ours else None

    def is_equal(self: Any, other: Any) -> bool:
        settings = [getattr(each, "hipfind_settings", None) for each in (self, other)]
        return bool(plain_eq(self, other) and settings[0] == settings[1])

    wrapper.__init__, wrapper.__eq__ = init, is_equal


def _has_our_layers(module: Any) -> bool:
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    names = [str(node.target) for graph in graphs for node in graph.nodes if node.op == "call_function"]
    return any(map(_OUR_LAYERS.search, names + [type(each).__name__ for each in module.modules()]))
