"""What a binding is, and what it says of a call: the problems in it, the tensors to make, and the results."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from operator import index
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from hipfind.torch.operations.forms import Form, NoProblemError, packed_strides, type_name

if TYPE_CHECKING:
    from hipfind.solvers.steps import StepList

Json = dict[str, Any]
Sizes = tuple[int, ...]
"""The lengths of a problem's x. They tell the problems of one family apart."""


class TooSmallError(NoProblemError):
    """The call is of a kind that is too cheap to be worth a row in the report."""


class Number(NamedTuple):
    """Stands for a floating-point argument. Its value may change from call to call, so no binding can see it."""

    argument: int


class NewTensor(NamedTuple):
    """It is made when it is first needed."""

    form: Form
    copy_of: int | None = None
    """A slot."""
    constant: int | None = None
    """The value of every element, for a tensor that all calls can share."""


@dataclass(slots=True)
class Part:
    """One problem of a call."""

    operation: str
    direction: str
    tensors: Mapping[str, Form]
    """Those that the problem's JSON describes. They have no gaps, unless they are slices of channels."""
    fields: Json
    """The rest of its JSON. A name that starts with an underscore only parts one family from another."""
    operands: Mapping[str, Form]
    """The tensors that its invoker takes."""
    scalars: Mapping[str, Number]
    results: tuple[int, ...] = ()
    """Where an operator has several parts, the results that this one gives."""
    constant_weights: bool = False
    loads: StepList = ()
    stores: StepList = ()
    """The steps of a compiled graph's product. Eager mode has only a bias, which is among the fields."""

    @property
    def sizes(self) -> Sizes:
        return self.tensors["x"].lengths

    @property
    def family(self) -> Hashable:
        """Equal for problems that differ only in their open lengths, as `solvers.families.Family` defines them.

        On traced integers, `index` leaves the conditions that hold a recipe to this family.
        """
        x = self.sizes
        if self.operation == "reduce":
            fixed = [1 if length == 1 else None for length in x]
        elif "axes" in self.fields:
            fixed = [index(x[axis]) if axis in self.fields["axes"] or x[axis] == 1 else None for axis in range(len(x))]
        else:
            y = self.tensors.get("y", self.tensors["x"]).lengths
            fixed = [index(x[axis]) if axis == 1 or x[axis] == 1 or y[axis] == 1 else None for axis in range(len(x))]
        forms = [
            (form.dtype, _arrangement(form), name == "w" and tuple(map(index, form.lengths)))
            for name, form in self.tensors.items()
        ]
        return self.operation, self.direction, *fixed, *forms, *self.fields.items(), self.loads, self.stores

    def title(self, sizes: Sizes | None = None) -> str:
        """A short name for a report. Without sizes it is the family's."""
        x, fields = self.tensors["x"], self.fields
        words = [fields.get("op") or f"{fields.get('mode', '')[:3]} {self.operation}".strip()]
        if window := self.tensors["w"].lengths[2:] if "w" in self.tensors else fields.get("window"):
            words += ["transposed"] * fields.get("transposed", False)
            words.append("x".join(map(str, window)) + (f"/{max(fields['strides'])}" * (max(fields["strides"]) > 1)))
            words += [f"dilated {max(fields['dilations'])}"] if max(fields.get("dilations", [1])) > 1 else []
        words += ["shifted"] * fields.get("shifted", False)
        words += [f"{fields['groups']} groups"] if fields.get("groups", 1) > 1 else []
        words += [f"+{name}" for name in ("scale", "bias", "residual") if fields.get(name)]
        words += [f"+{fields['activation']}"] if fields.get("activation", "none") != "none" else []
        words += [f"+{step.spelling[0]}" for step in self.stores]
        words += [f"after {'+'.join(step.spelling[0] for step in self.loads)}"] if self.loads else []
        words += [self.direction.replace("_", " ")] if self.direction != "forward" else []
        fixed = fields["axes"] if "axes" in fields and self.operation != "reduce" else [1]
        lengths = sizes or [length if axis in fixed or length == 1 else "*" for axis, length in enumerate(x.lengths)]
        words.append("x".join(map(str, lengths)))
        words += [f"to {self.tensors['y'].lengths[1]}"] if "w" in self.tensors else []
        words += [f"to {'x'.join(map(str, fields['_outputs']))}"] if fields.get("adaptive") else []
        words += [f"over {','.join(map(str, fields['axes']))}"] if "axes" in fields else []
        words += [f"{name} of {it.whole.lengths[1]} channels" for name, it in self.tensors.items() if it.whole]
        words.append(fields.get("math", type_name(x.dtype)))
        return " ".join(words if (x.whole or x).is_contiguous else [*words, "channels last"])

    def to_json(self) -> Json:
        fields = {name: list(it) if isinstance(it, tuple) else it for name, it in self.fields.items() if name[0] != "_"}
        tensors = {name: form.to_json() for name, form in self.tensors.items()}
        if self.loads or self.stores:
            from hipfind.solvers.steps.spelling import steps_json  # eager mode never loads the solvers

            fields |= {"loads": steps_json(self.loads), "stores": steps_json(self.stores)}
        return {"operation": self.operation, "direction": self.direction, **tensors, **fields}


class Call:
    """One call of an operator. A binding fills it in."""

    def __init__(self, arguments: Sequence[Any], is_gpu: bool, tf32: bool) -> None:
        self.arguments = arguments
        """By slot, for a binding that must ask PyTorch about them."""
        self.is_gpu = is_gpu
        self.tf32 = tf32
        """Whether an fp32 convolution may round its products to TF32."""
        self.new_tensors: list[NewTensor] = []
        self.parts: list[Part] = []
        self.results: Sequence[Form | None] = ()
        """None for a result that is not wanted, or that only PyTorch computes."""
        self.destination: Form | None = None
        """The argument that gets y, if the operator has one."""

    def part_that_gives(self, result: int) -> int:
        return next((number for number, part in enumerate(self.parts) if result in part.results), 0)

    def new(self, lengths: Sequence[int], dtype: Any, channels_last: bool = False) -> Form:
        return self.new_strided(lengths, packed_strides(lengths, channels_last), dtype)

    def output(self, lengths: Sequence[int], dtype: Any, channels_last: bool) -> Form:
        """Where y is written: the destination, or else a new tensor."""
        if (y := self.destination) is None:
            return self.new(lengths, dtype, channels_last)
        if y.lengths != tuple(lengths) or y.dtype != dtype or (y.whole or y).order is None:
            raise NoProblemError("the destination has the wrong shape, type or strides")
        return y

    def new_strided(self, lengths: Sequence[int], strides: Sequence[int], dtype: Any, **origin: int) -> Form:
        form = Form(tuple(lengths), tuple(strides), dtype, len(self.arguments) + len(self.new_tensors))
        self.new_tensors.append(NewTensor(form, **origin))
        return form

    def packed(self, form: Form, channels_last: bool = False) -> Form:
        """The tensor if it has no gaps, or else a copy in that layout, such as PyTorch too would make."""
        if form.order is not None:
            return form
        return self.new_strided(
            form.lengths, packed_strides(form.lengths, channels_last), form.dtype, copy_of=form.slot
        )

    def packed_or_sliced(self, form: Form, channels_last: bool) -> Form:
        """As `packed`, but a slice of channels is read where it is."""
        return form if form.order is None and form.whole else self.packed(form, channels_last)

    def laid_out_like(self, form: Form, other: Form) -> Form:
        """The tensor if its elements lie as the other's do, or else such a copy."""
        if form.lengths != other.lengths:
            raise NoProblemError("a tensor has the wrong shape")
        if _arrangement(form) == _arrangement(other) is not None:
            return form
        if other.order is None:
            raise NoProblemError("a tensor would need the gaps of another")
        return self.new_strided(other.lengths, other.strides, form.dtype, copy_of=form.slot)

    def cast(self, form: Form, dtype: Any) -> Form:
        if form.dtype == dtype:
            return form
        return self.new_strided(form.lengths, packed_strides(form.lengths), dtype, copy_of=form.slot)

    def vector(self, form: Form | None, length: int) -> Form:
        """A tensor with one value for each channel."""
        if form is None or form.lengths != (length,):
            raise NoProblemError("a tensor for each channel is missing, or has the wrong shape")
        return self.packed(form)

    def constant(self, value: int, length: int, dtype: Any) -> Form:
        return self.new_strided((length,), (1,), dtype, constant=value)


@dataclass(frozen=True)
class Binding:
    """All that hipfind knows of one operator. Eager mode, compiled graphs and the recorder share it."""

    name: str
    """Such as `aten::mean.dim`."""
    describe: Callable[..., None]
    """Takes a Call, and then the operator's arguments with a Form for each tensor and a Number for each float.

    It may raise NoProblemError. It runs on traced integers too, so every check on a length must be its own.
    """
    weights: tuple[int, ...] = ()
    """The arguments whose lengths tell one layer from another."""
    open_integers: tuple[int, ...] = ()
    """The integer arguments that change with the batch or the image."""
    has_mask: bool = False
    """Whether the last argument lists the wanted results, so that PyTorch can be left with some of them."""
    pytorch: Callable[..., Any] | None = None
    """Runs in place of PyTorch's kernel, which it takes first, for calls that this kernel alone would get wrong."""
    is_too_small: Callable[[int], bool] | None = None
    """Takes the elements of the first tensor."""
    stand_in: Callable[..., Any] | None = None
    """Serves as PyTorch's kernel on a device for which it has none."""

    @property
    def is_compiled(self) -> bool:
        """Whether it is one of hipfind's own operators, whose last argument names a session."""
        return not self.name.startswith("aten::")

    @property
    def title(self) -> str:
        return self.name.partition("::")[2].partition(".")[0]

    @staticmethod
    def forms(arguments: Sequence[Any]) -> list[Any]:
        """The arguments as `describe` takes them."""
        slots = [
            Form.of(each, slot) if isinstance(each, Tensor) else Number(slot) if isinstance(each, float) else each
            for slot, each in enumerate(by_slot(arguments))
        ]
        items = iter(slots[len(arguments) :])
        return [[next(items) for _ in it] if _has_slots(it) else slots[slot] for slot, it in enumerate(arguments)]

    def read(self, arguments: Sequence[Any], given: Sequence[Any], is_gpu: bool, tf32: bool) -> Call:
        """`given` is what `forms` makes of the arguments, perhaps with traced integers."""
        if self.is_too_small and self.is_too_small(given[0].elements):
            raise TooSmallError
        call = Call(by_slot(arguments), is_gpu, tf32)
        self.describe(call, *(given[:-1] if self.is_compiled else given))
        for form in (form for part in call.parts for form in part.tensors.values()):
            if not form.dtype.is_floating_point:
                raise NoProblemError("its tensors are not floating-point")
            type_name(form.dtype)
        call.arguments = ()  # it may be kept, and must not keep them
        return call

    def left_to_pytorch(self, call: Call, arguments: Sequence[Any]) -> list[bool]:
        """For each result, whether it is wanted although no part gives it."""
        return [self.has_mask and form is None and arguments[-1][number] for number, form in enumerate(call.results)]


def by_slot(arguments: Sequence[Any], tensor_type: type = Tensor) -> list[Any]:
    """The arguments, and then the items of those that are lists of tensors or of floats."""
    return [*arguments, *(item for each in arguments if _has_slots(each, tensor_type) for item in each)]


def _has_slots(argument: Any, tensor_type: type = Tensor) -> bool:
    return isinstance(argument, list) and bool(argument) and isinstance(argument[0], (tensor_type, float))


def _arrangement(form: Form) -> Hashable:
    """How its elements lie, whatever its batch and image lengths are."""
    if (order := form.order) is None and (whole := form.whole):
        return whole.order, index(whole.lengths[1])
    return order


def require_elements(*forms: Form) -> None:
    for form in forms:
        for length in form.lengths:
            if length < 1:
                raise NoProblemError("a tensor is empty")
