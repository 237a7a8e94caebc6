"""Turning each of hipfind's operations into a call of package.hpp, in the C++ that Inductor writes for the model.

Inductor allocates the result, and so reuses its memory as it does for its own kernels.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node, has_side_effect
from torch.utils._pytree import tree_leaves

from hipfind.kernels.errors import HipfindError
from hipfind.torch.compiled import ops
from hipfind.torch.compiled.nodes import arguments, value
from hipfind.torch.compiled.offers import example_arguments
from hipfind.torch.dispatch import tally
from hipfind.torch.exporting.contents import PackageContents
from hipfind.torch.exporting.layers import ExportedLayer, tune
from hipfind.torch.operations.binding import by_slot
from hipfind.torch.operations.forms import packed_strides
from hipfind.torch.session import Session

_FUNCTION = "aoti_torch_hipfind_layer"


class _TableRow(NamedTuple):
    """A layer of the package. Its call takes the inputs and then the outputs."""

    contents: PackageContents
    number: int
    inputs: list[str]
    outputs: dict[str, Any]
    """By name, a tensor whose lengths and strides Inductor is to allocate."""
    results: list[str | None]
    """The outputs that the operation returns. None stands for an empty tensor."""
    channels_last: bool
    slices: set[str]
    """The inputs that lie in a larger buffer, and stay where they are. y is one if the layer writes into a buffer."""


class _LayerCall(ir.ExternKernel):  # type: ignore[misc]
    """It writes into buffers that are allocated before it."""

    def __init__(self, operands: list[Any], written: list[Any], row: _TableRow) -> None:
        nothing = ir.NoneLayout(device=written[0].get_device())
        super().__init__(None, nothing, self.unwrap_storage(operands))
        self._row = row
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        self.mutation_outputs = [ir.MutationOutput(nothing, each, self) for each in written]

    def codegen(self, wrapper: Any) -> None:
        if not getattr(wrapper, "has_hipfind_source", False):
            wrapper.has_hipfind_source = True
            wrapper.header.splice(self._row.contents.source())
        tensors = "{" + ", ".join(map(wrapper.val_to_arg_str, self.inputs)) + "}"
        listed = [tensors, "kernels.hipfind", str(self._row.number), "stream"]
        wrapper.generate_c_shim_extern_kernel_call(_FUNCTION, listed, self.get_device().type)


def lower_layers(graph: Graph, session: Session, contents: PackageContents) -> None:
    for node in [node for node in graph.nodes if node.target in ops.BINDINGS]:
        layer = _tuned_layer(node, session)
        (part,), slots = layer.call.parts, by_slot(node.args, Node)
        inputs = {name: slots[form.slot] for name, form in part.operands.items() if form.slot < len(slots)}
        made = {form.slot: name for name, form in part.operands.items() if name not in inputs}
        results = [made.get(form.slot) for form in layer.call.results if form]
        # A result has the traced lengths, which may be open. Only a layer of fixed sizes has other outputs.
        traced = dict(zip(results, tree_leaves(value(node)), strict=False))
        outputs = {name: traced[name] if name in traced else _meta(part.operands[name]) for name in made.values()}
        slices = {name for name in inputs if name == "y" or part.operands[name].order is None}
        numbers = {name: slots[number.argument] for name, number in part.scalars.items()}
        with tally.changed:
            number = contents.add(layer, arguments(node), [*inputs, *outputs], slices | outputs.keys(), numbers)
        channels_last = arguments(node).get("channels_last", False)
        row = _TableRow(contents, number, list(inputs), outputs, results, channels_last, slices)
        with graph.inserting_before(node):
            lowered = graph.call_function(_hipfind_layer, tuple(inputs.values()))
        lowered.meta.update(node.meta, hipfind_row=row)
        lowered.meta.pop("eager_input_vals", None)
        node.replace_all_uses_with(lowered)
        graph.erase_node(node)
    graph.eliminate_dead_code()


def _tuned_layer(node: Node, session: Session) -> ExportedLayer:
    """Inductor's passes may have changed its problem since it was chosen."""
    layer = ExportedLayer(session, value(arguments(node)["x"]), node.target, example_arguments(node.args))
    if not (layer.winner or layer.variants):
        with unset_fake_temporarily():
            tune(layer.router, [layer])
    if layer.needs_copies or not (layer.is_dynamic or layer.winner or layer.variants):
        raise HipfindError(f"export has no kernel for {layer.example.route.part.title(layer.example.sizes)}")
    return layer


def _meta(form: Any) -> Any:
    with unset_fake_temporarily():
        return torch.empty_strided(form.lengths, form.strides, dtype=form.dtype, device="meta")


def _hipfind_layer(*inputs: Any) -> Any:
    """Inductor calls this with its own tensors."""
    row: _TableRow = V.graph.current_node.meta["hipfind_row"]
    packed, device = partial(_packed, channels_last=row.channels_last), inputs[0].get_device()
    given = {
        name: ir.ExternKernel.realize_input(each) if name in row.slices else packed(each)
        for name, each in zip(row.inputs, inputs, strict=True)
    }
    made = {name: _allocated(like, device) for name, like in row.outputs.items()}
    written = [ir.ExternKernel.realize_input(each) for each in made.values()]
    _LayerCall([*given.values(), *written], [*written, *([given["y"]] if "y" in given else [])], row)
    traced = tree_leaves(V.graph.current_node.meta.get("val"))
    results = [
        made[name] if name else _allocated(like, device) for name, like in zip(row.results, traced, strict=False)
    ]
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def _allocated(like: Any, device: torch.device) -> Any:
    layout = ir.FallbackKernel.tensor_to_layout(like)
    return lowering.empty_strided(list(layout.size), list(layout.stride), dtype=like.dtype, device=device)


_hipfind_layer._inductor_lowering_function = True  # type: ignore[attr-defined]
# Its results are new tensors. Unless it is told so, PyTorch 2.14 fails when it traces a view that a layer reads again.
_hipfind_layer._inductor_lowering_output_metadata_ignores_input_storage = True  # type: ignore[attr-defined]
has_side_effect(_hipfind_layer)


def _packed(operand: Any, channels_last: bool) -> Any:
    buffer, strides = ir.ExternKernel.realize_input(operand), packed_strides(operand.get_size(), channels_last)
    layout = buffer.maybe_get_layout()
    # Inductor would match the strides of axes of length 1 too, with a view that costs the host time in each call.
    if isinstance(layout, ir.FixedLayout) and ir.significant_strides_equal(strides, layout.stride, layout.size):
        return buffer
    return ir.ExternKernel.require_exact_strides(buffer, strides)
