"""Turning each of hipfind's operations into a call of package.hpp, in the C++ that Inductor writes for the model.

Inductor allocates the result, and so reuses its memory as it does for its own kernels.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx import Graph, Node, has_side_effect

from hipfind.solvers.steps.problem import ShortEpilogue
from hipfind.torch.compiled import ops
from hipfind.torch.compiled.layouts import example
from hipfind.torch.compiled.nodes import arguments, result, value
from hipfind.torch.compiled.offers import example_arguments
from hipfind.torch.dispatch import tally
from hipfind.torch.exporting.contents import PackageContents
from hipfind.torch.exporting.layers import OPERANDS, ExportedLayer
from hipfind.torch.operations.forms import Form, packed_strides
from hipfind.torch.operations.steps import CallSteps
from hipfind.torch.session import Session

_FUNCTION = "aoti_torch_hipfind_layer"


class _TableRow(NamedTuple):
    """A layer of the package, and the names of the operands that it is given."""

    contents: PackageContents
    number: int
    names: list[str]
    channels_last: bool
    is_sliced: bool
    """Whether x is some channels of a buffer, and so has gaps."""

    def add_source(self, wrapper: Any) -> None:
        if not getattr(wrapper, "has_hipfind_source", False):
            wrapper.has_hipfind_source = True
            wrapper.header.splice(self.contents.source())

    def arguments(self, operands: Sequence[Any]) -> list[str]:
        """Those that follow y."""
        given = dict(zip(self.names, map(V.graph.wrapper_code.val_to_arg_str, operands), strict=True))
        return [*(given.get(name, "nullptr") for name in OPERANDS), "kernels.hipfind", str(self.number), "stream"]


class _LayerCall(ir.ExternKernelOut):  # type: ignore[misc]
    """Inductor writes it as a call of one of PyTorch's C functions, with the result first."""

    def __init__(self, layout: Any, operands: list[Any], row: _TableRow) -> None:
        super().__init__(layout, operands, cpp_kernel_name=_FUNCTION)
        self._row = row

    def codegen(self, wrapper: Any) -> None:
        self._row.add_source(wrapper)
        super().codegen(wrapper)

    def codegen_args(self) -> list[str]:
        return self._row.arguments(self.inputs)


class _LayerCallInto(ir.ExternKernel):  # type: ignore[misc]
    """The same call, for a y that is a slice of a buffer."""

    def __init__(self, y: Any, operands: list[Any], row: _TableRow) -> None:
        super().__init__(None, ir.NoneLayout(device=y.get_device()), self.unwrap_storage([y, *operands]))
        self._row = row
        V.graph.mark_buffer_mutated(y.get_name())
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)

    def get_mutation_names(self) -> list[str]:
        return [self.inputs[0].get_name()]

    def codegen(self, wrapper: Any) -> None:
        self._row.add_source(wrapper)
        y, *operands = self.inputs
        listed = [wrapper.val_to_arg_str(y), *self._row.arguments(operands)]
        wrapper.generate_c_shim_extern_kernel_call(_FUNCTION, listed, y.get_device().type)


def lower_layers(graph: Graph, session: Session, contents: PackageContents) -> None:
    for node in [node for node in graph.nodes if node.target in ops.BINDINGS]:
        call, y = _by_name(node), result(node, 0) if node.target is ops.norm else node
        assert y is not None
        with tally.changed:
            layer = ExportedLayer(session, value(call["x"]), node.target, example_arguments(node.args))
            is_sliced = Form.of(example(value(call["x"]))).whole is not None
            number = contents.add(layer, call | {"is_sliced": is_sliced})
        operands = {name: call[name] for name in OPERANDS if call.get(name) is not None}
        row = _TableRow(contents, number, list(operands), call.get("channels_last", False), is_sliced)
        with graph.inserting_before(node):
            lowered = graph.call_function(_hipfind_layer, (call.get("y"), *operands.values()))
        lowered.meta.update(y.meta, hipfind_row=row)
        lowered.meta.pop("eager_input_vals", None)
        y.replace_all_uses_with(lowered)
        if "y" in call:
            graph.erase_node(node)
    graph.eliminate_dead_code()


def _by_name(node: Node) -> dict[str, Any]:
    """The operation's arguments, with a product's steps spelt out as a norm's are."""
    call = arguments(node)
    if "steps" not in call:
        return call
    steps = CallSteps.read(call["steps"])
    usual = {"activation": ShortEpilogue.among(steps.stores).activation, "slope": 0.0}
    return call | usual | steps.named(call["terms"], call["numbers"])


def _hipfind_layer(y: Any, x: Any, *others: Any) -> Any:
    """Inductor calls this with its own tensors. Without a y to write into, it returns one."""
    meta = V.graph.current_node.meta
    row: _TableRow = meta["hipfind_row"]
    packed = partial(_packed, channels_last=row.channels_last)
    operands = [ir.ExternKernel.realize_input(x) if row.is_sliced else packed(x), *map(packed, others)]
    if y is None:
        return ir.TensorBox.create(_LayerCall(ir.FallbackKernel.tensor_to_layout(meta["val"]), operands, row))
    _LayerCallInto(ir.ExternKernel.realize_input(y), operands, row)
    return None


_hipfind_layer._inductor_lowering_function = True  # type: ignore[attr-defined]
has_side_effect(_hipfind_layer)


def _packed(operand: Any, channels_last: bool) -> Any:
    buffer, strides = ir.ExternKernel.realize_input(operand), packed_strides(operand.get_size(), channels_last)
    layout = buffer.maybe_get_layout()
    # Inductor would match the strides of axes of length 1 too, with a view that costs the host time in each call.
    if isinstance(layout, ir.FixedLayout) and ir.significant_strides_equal(strides, layout.stride, layout.size):
        return buffer
    return ir.ExternKernel.require_exact_strides(buffer, strides)
