"""A recipe: what a binding says of a call, as formulas that the C++ dispatcher follows at other sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hipfind.kernels.formulas import OPERATORS, Trace, example
from hipfind.torch.dispatch import native
from hipfind.torch.dispatch.launching import constant
from hipfind.torch.dispatch.native import NONE, PYTORCH
from hipfind.torch.operations.binding import Binding, Call, Part, by_slot
from hipfind.torch.operations.forms import Form, NoProblemError

_OPERATOR_NUMBERS = {name: number for number, name in enumerate(OPERATORS)}
_SCALAR_TYPES = {torch.uint8: 0, torch.int64: 4, torch.float16: 5, torch.float32: 6, torch.float64: 7}
_SCALAR_TYPES[torch.bfloat16] = 15
"""c10::ScalarType."""


def recipe(
    binding: Binding,
    arguments: Sequence[Any],
    device: torch.device,
    tf32: bool,
    route_number: Callable[[Part], int],
    left_alone_number: Callable[[NoProblemError], int],
) -> bytes:
    """Runs the binding once more, on traced integers."""
    trace, given = _traced(binding, arguments)
    try:
        call, left_alone = binding.read(arguments, given, device.type != "cpu", tf32), 0
        routes = [route_number(part) for part in call.parts]
    except NoProblemError as error:
        call, left_alone, routes = Call(arguments, False, False), left_alone_number(error), []
    wanted = [number for new in call.new_tensors for number in (*new.form.lengths, *new.form.strides)]
    formulas, found = trace.formulas([*wanted, *(length for part in call.parts for length in part.sizes)])
    places = iter(found)

    def next_places(numbers: Sequence[int]) -> list[int]:
        return [next(places) for _ in numbers]

    tensors = [
        (
            _SCALAR_TYPES[form.dtype],
            NONE if copy_of is None else copy_of,
            0 if value is None else constant(value, example(form.lengths[0]), form.dtype, device).data_ptr(),
            next_places(form.lengths),
            next_places(form.strides),
        )
        for form, copy_of, value in call.new_tensors
    ]
    parts = [
        (
            route,
            part.operands["w"].slot if part.constant_weights else NONE,
            next_places(part.sizes),
            _by_name({name: form.slot for name, form in part.operands.items()}),
            _by_name({name: number.argument for name, number in part.scalars.items()}),
        )
        for route, part in zip(routes, call.parts, strict=True)
    ]
    results = [
        (form.slot, call.part_that_gives(number)) if form else (NONE, PYTORCH if is_left else 0)
        for number, (form, is_left) in enumerate(
            zip(call.results, binding.left_to_pytorch(call, arguments), strict=True)
        )
    ]
    steps = [(_OPERATOR_NUMBERS[name], left, right) for name, left, right in formulas.steps]
    return native.flat([formulas.inputs, steps, list(formulas.conditions), left_alone, tensors, parts, results])


def _traced(binding: Binding, arguments: Sequence[Any]) -> tuple[Trace, list[Any]]:
    """The inputs are in the order of the slots: a tensor's lengths and then its strides, or an open integer."""
    values: list[int] = []
    starts: dict[int, int] = {}
    for slot, each in enumerate(by_slot(arguments)):
        starts[slot] = len(values)
        if isinstance(each, Tensor):
            values += [*each.shape, *each.stride()]
        elif slot in binding.open_integers:
            values.append(each)
    trace = Trace(values)

    def traced(form: Any) -> Any:
        if not isinstance(form, Form):
            return list(map(traced, form)) if isinstance(form, list) else form
        inputs = tuple(trace.inputs[starts[form.slot] : starts[form.slot] + 2 * form.rank])
        # The dispatcher tells calls apart by the lengths of their weights, so those need no conditions.
        lengths = form.lengths if form.slot in binding.weights else inputs[: form.rank]
        return Form(lengths, inputs[form.rank :], form.dtype, form.slot)

    forms = enumerate(binding.forms(arguments))
    return trace, [trace.inputs[starts[slot]] if slot in binding.open_integers else traced(it) for slot, it in forms]


def _by_name(values: dict[str, int]) -> list[int]:
    listed = [NONE] * native.MOST_NAMES
    for name, value in values.items():
        listed[native.name_number(name)] = value
    return listed
