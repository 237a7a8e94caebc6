"""Turning each of hipfind's operations into a call of package.hpp, in the C++ that Inductor writes for the model.

Inductor allocates the result, and so reuses its memory as it does for its own kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from hipfind.torch.compiled import ops
from hipfind.torch.compiled.chains import arguments, result, value
from hipfind.torch.dispatch import tally
from hipfind.torch.exporting.contents import PackageContents
from hipfind.torch.exporting.layers import OPERANDS, ExportedLayer
from hipfind.torch.operations.forms import packed_strides
from hipfind.torch.session import Session


class _LayerCall(ir.ExternKernelOut):  # type: ignore[misc]
    """Inductor writes it as a call of one of PyTorch's C functions, with the result first."""

    def __init__(self, layout: Any, operands: dict[str, Any], number: int, contents: PackageContents) -> None:
        super().__init__(layout, list(operands.values()), cpp_kernel_name="aoti_torch_hipfind_layer")
        self._names, self._number, self._contents = list(operands), number, contents

    def codegen(self, wrapper: Any) -> None:
        if not getattr(wrapper, "has_hipfind_source", False):
            wrapper.has_hipfind_source = True
            wrapper.header.splice(self._contents.source())
        super().codegen(wrapper)

    def codegen_args(self) -> list[str]:
        given = dict(zip(self._names, map(V.graph.wrapper_code.val_to_arg_str, self.inputs), strict=True))
        return [*(given.get(name, "nullptr") for name in OPERANDS), "kernels.hipfind", str(self._number), "stream"]


def lower_layers(graph: Graph, session: Session, contents: PackageContents) -> None:
    for node in [node for node in graph.nodes if node.target in ops.BINDINGS]:
        call, y = arguments(node), result(node, 0) if node.target is ops.norm else node
        assert y is not None
        with tally.changed:
            number = contents.add(ExportedLayer(session, node), call)
        operands = {name: call[name] for name in OPERANDS if call.get(name) is not None}
        lowering = _lowering(y, call.get("channels_last", False), number, contents)
        with graph.inserting_before(node):
            lowered = graph.call_function(lowering, kwargs=operands)
        lowered.meta.update(y.meta)
        lowered.meta.pop("eager_input_vals", None)
        y.replace_all_uses_with(lowered)
    graph.eliminate_dead_code()


def _lowering(y: Node, channels_last: bool, number: int, contents: PackageContents) -> Callable[..., Any]:
    """Inductor calls a node's target with its own tensors, if the target is marked like this."""
    like = value(y)

    def packed(operand: Any) -> Any:
        buffer, strides = ir.ExternKernel.realize_input(operand), packed_strides(operand.get_size(), channels_last)
        layout = buffer.maybe_get_layout()
        # Inductor would match the strides of axes of length 1 too, with a view that costs the host time in each call.
        if isinstance(layout, ir.FixedLayout) and ir.significant_strides_equal(strides, layout.stride, layout.size):
            return buffer
        return ir.ExternKernel.require_exact_strides(buffer, strides)

    def hipfind_layer(**operands: Any) -> Any:
        layout = ir.FallbackKernel.tensor_to_layout(like)
        given = {name: packed(operand) for name, operand in operands.items()}
        return ir.TensorBox.create(_LayerCall(layout, given, number, contents))

    hipfind_layer._inductor_lowering_function = True  # type: ignore[attr-defined]
    return hipfind_layer
