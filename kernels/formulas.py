"""Integers that remember how they were computed, so that code written for one size gives formulas for many.

Code runs as usual on traced integers. Arithmetic is recorded as steps, and each comparison as a condition. At any other
inputs that meet the conditions, the code would have gone the same way, and the steps give its results.
`runtime/formulas.hpp` evaluates them in native code.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

OPERATORS: dict[str, Callable[[int, int], int]] = {
    "const": lambda value, _: value,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "min": min,
    "max": max,
    "gcd": math.gcd,
    "shl": operator.lshift,
    "and": operator.and_,
    "bits": lambda value, _: value.bit_length(),
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
}
"""In the order of `formulas.hpp`. Division rounds down, as in Python."""
_INT64 = range(-(2**63), 2**63)

_COMPARISONS = ("lt", "le", "eq", "ne")

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Step = tuple[str, int, int]
"""An operator and the places of its two operands. A `const` has its value instead, and then 0."""


class Formulas(NamedTuple):
    """A *place* numbers a value: first the inputs, and then the result of each step."""

    inputs: int
    steps: Sequence[Step]
    conditions: Sequence[int]
    """The places whose values must not be 0."""

    def evaluate(self, inputs: Sequence[int]) -> list[int] | None:
        """The value at every place. None if a condition fails, or if a step has no result that fits 64 bits."""
        if len(inputs) != self.inputs:
            return None
        values = list(inputs)
        for name, left, right in self.steps:
            if name == "const":
                values.append(left)
                continue
            left, right = values[left], values[right]
            if (name in ("div", "mod") and not right) or (name == "shl" and not 0 <= right < 63):
                return None
            if (value := int(OPERATORS[name](left, right))) not in _INT64:
                return None
            values.append(value)
        return values if all(values[place] for place in self.conditions) else None


class TracedKeyError(TypeError):
    """A traced integer was hashed. A cache that kept it would hand traced results to callers with plain integers."""


class Trace:
    """The record of one run. Its `inputs` are the traced integers to run on."""

    def __init__(self, values: Iterable[int]) -> None:
        self.inputs: list[Any] = [Traced(self, place, value) for place, value in enumerate(values)]
        self._places: dict[Step, int] = {}
        self._conditions: dict[int, None] = {}
        self._pinned: set[int] = set()
        """The places that a condition holds to their present value."""

    def formulas(self, results: Iterable[Any]) -> tuple[Formulas, list[int]]:
        """The steps that these results and the conditions need, and the place of each result."""
        wanted = [self._place(each) for each in results]
        needed = {*wanted, *self._conditions}
        for (name, left, right), place in reversed(self._places.items()):
            if place in needed and name != "const":
                needed |= {left, right}
        moved = {place: place for place in range(len(self.inputs))}
        steps: list[Step] = []
        for (name, left, right), place in self._places.items():
            if place in needed:
                moved[place] = len(moved)
                steps.append((name, left, right) if name == "const" else (name, moved[left], moved[right]))
        conditions = [moved[place] for place in self._conditions]
        return Formulas(len(self.inputs), steps, conditions), [moved[place] for place in wanted]

    def compute(self, name: str, left: Any, right: Any) -> Any:
        """One step. Its result is a plain integer where it depends on no input."""
        left, right = self._simplest(left), self._simplest(right)
        value = int(OPERATORS[name](example(left), example(right)))
        if isinstance(left, int) and (isinstance(right, int) or (name, left) == ("mul", 0)):
            return value
        if isinstance(left, int) and (name, left) in (("add", 0), ("mul", 1)):
            return right
        if isinstance(right, int) and (name, right) in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1)):
            return left
        if isinstance(right, int) and (name, right) in (("mul", 0), ("mod", 1)):
            return 0
        constant = left if isinstance(left, int) else right if isinstance(right, int) else None
        if name == "gcd" and constant == 1:
            return 1
        if name in _COMPARISONS and constant is not None and constant not in _INT64:
            return value
        operands = [self._place(left), self._place(right)]
        if name in ("add", "mul", "min", "max", "eq", "ne"):
            operands.sort()
        if operands[0] == operands[1] and name in ("sub", *_COMPARISONS):
            return value
        return Traced(self, self._record((name, operands[0], operands[1])), value)

    def require(self, name: str, left: Any, right: Any) -> None:
        """Makes a condition of a comparison that holds now."""
        if isinstance(holds := self.compute(name, left, right), Traced):
            self._conditions[holds.place] = None
            if name == "eq" and isinstance(self._simplest(right), int):
                self._pinned.add(left.place)

    def _simplest(self, number: Any) -> Any:
        if isinstance(number, Traced) and number.trace is not self:
            raise ValueError("the integer belongs to another trace")
        return number.value if isinstance(number, Traced) and number.place in self._pinned else number

    def _place(self, number: Any) -> int:
        number = self._simplest(number)
        return number.place if isinstance(number, Traced) else self._record(("const", int(number), 0))

    def _record(self, step: Step) -> int:
        return self._places.setdefault(step, len(self.inputs) + len(self._places))


def _step(name: str, swapped: bool = False) -> Callable[[Traced, Any], Any]:
    def method(self: Traced, other: Any) -> Any:
        if not isinstance(other, int | Traced):
            return NotImplemented
        return self.trace.compute(name, other, self) if swapped else self.trace.compute(name, self, other)

    return method


class Traced:
    """It is no subclass of int, so nothing can read its value without leaving a condition, except `example`."""

    __slots__ = ("place", "trace", "value")

    def __init__(self, trace: Trace, place: int, value: int) -> None:
        self.trace, self.place, self.value = trace, place, value

    __add__, __radd__ = _step("add"), _step("add", True)
    __sub__, __rsub__ = _step("sub"), _step("sub", True)
    __mul__, __rmul__ = _step("mul"), _step("mul", True)
    __floordiv__, __rfloordiv__ = _step("div"), _step("div", True)
    __mod__, __rmod__ = _step("mod"), _step("mod", True)
    __lshift__, __rlshift__ = _step("shl"), _step("shl", True)
    __and__, __rand__ = _step("and"), _step("and", True)

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self.trace.compute("max", self, -self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def bit_length(self) -> Any:
        return self.trace.compute("bits", self, 0)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | Traced):
            return NotImplemented
        is_equal = self.value == example(other)
        self.trace.require("eq" if is_equal else "ne", self, other)
        return is_equal

    def __lt__(self, other: Any) -> bool:
        return self._is_less(self, other)

    def __gt__(self, other: Any) -> bool:
        return self._is_less(other, self)

    def __le__(self, other: Any) -> bool:
        return not self._is_less(other, self)

    def __ge__(self, other: Any) -> bool:
        return not self._is_less(self, other)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Whatever needs a plain integer holds the formulas to this value."""
        self.trace.require("eq", self, self.value)
        return self.value

    def __hash__(self) -> int:
        raise TracedKeyError("a traced integer cannot be a key")

    def __repr__(self) -> str:
        return str(self.value)

    def _is_less(self, left: Any, right: Any) -> bool:
        if not isinstance(left, int | Traced) or not isinstance(right, int | Traced):
            raise TypeError("a traced integer is compared only with integers")
        if is_less := example(left) < example(right):
            self.trace.require("lt", left, right)
        else:
            self.trace.require("le", right, left)
        return is_less


def example(number: Any) -> int:
    """The value in this run. It leaves no condition, so it must decide nothing that the formulas stand for."""
    value: int = number.value if isinstance(number, Traced) else number
    return value


def _without_branch(name: str, plain: Callable[[Sequence[int]], int]) -> Callable[..., int]:
    def pair(left: Any, right: Any) -> Any:
        traced = left if isinstance(left, Traced) else right
        return traced.trace.compute(name, left, right) if isinstance(traced, Traced) else OPERATORS[name](left, right)

    def combined(*numbers: Any) -> Any:
        if not (traced := [each for each in numbers if type(each) is Traced]):
            return plain(numbers)
        constants = [each for each in numbers if type(each) is not Traced]
        return reduce(pair, [plain(constants), *traced] if constants else traced)

    return combined


least, most = _without_branch("min", min), _without_branch("max", max)
gcd = _without_branch("gcd", lambda numbers: math.gcd(*numbers))
"""As min, max and math.gcd. Those would leave conditions that hold for few other inputs, and these leave none."""


def cached_unless_traced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As `lru_cache`, for a function whose arguments may hold traced integers."""
    cached: Any = lru_cache(maxsize=256)(function)

    @wraps(function)
    def call(*args: Arguments.args, **named: Arguments.kwargs) -> Result:
        try:
            result: Result = cached(*args, **named)
        except TracedKeyError:
            return function(*args, **named)
        return result

    return call
