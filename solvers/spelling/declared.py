"""Problems whose network config and JSON both follow from the annotations of their dataclass fields."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields
from enum import Enum, auto
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Self, Union, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, StrictBool, StrictFloat, create_model

from hipfind.kernels.dtypes import DType
from hipfind.kernels.tensor import Tensor
from hipfind.solvers.problem import Problem, ProblemError
from hipfind.solvers.spelling import values
from hipfind.solvers.spelling.values import Integer, JsonModel, JsonTensor


class Written(Enum):
    """Marks a field that is not always written. A field that is added to a released operation must be WHEN_SET."""

    WHEN_SET = auto()
    """Both spellings leave it out while it has its default."""
    IN_JSON_OR_WHEN_SET = auto()
    NEVER = auto()


@dataclass(frozen=True)
class JsonDefault:
    """Marks what a field is when JSON leaves it out, in place of the dataclass's default."""

    value: object


INFERRED = JsonDefault(None)
"""The problem's `_completed` works it out from the other fields."""

_KINDS: dict[Any, tuple[Callable[[str], Any], Any]] = {
    Tensor: (values.read_tensor, JsonTensor),
    tuple[int, ...]: (values.read_integers, Annotated[list[Integer], AfterValidator(tuple)]),
    int: (values.read_integer, Integer),
    float: (values.read_number, StrictFloat),
    bool: (values.read_switch, StrictBool),
    DType: (values.read_dtype, DType),
}
"""For each type of field: how a network config's text is read, and what JSON must give."""


@dataclass(frozen=True)
class FieldKind:
    """Marks a field whose type is none of the usual ones, and says how it is spelt."""

    read: Callable[[str], Any]
    json_type: Any
    from_json: Callable[[Any], Any]
    as_text: Callable[[Any], str]
    as_json: Callable[[Any], object]


@dataclass(frozen=True)
class DeclaredField:
    name: str
    default: Any
    written: Written | None
    read: Callable[[str], Any]
    in_json: tuple[Any, Any]
    """Its type and its default."""
    kind: FieldKind | None


class DeclaredProblem(Problem):
    _leading: ClassVar[tuple[str, ...]] = ()
    """The fields that are written first. The others follow in the order of their declaration."""
    _trailing: ClassVar[tuple[str, ...]] = ()
    """Those that are written last."""
    _shorthand: ClassVar[type | None] = None
    """A dataclass of further fields that both spellings have. `_from_spelt` and `_spelt_value` translate them."""
    _json_only: ClassVar[Mapping[str, Any]] = {}
    """Optional fields that JSON may have besides, by their types. `_completed` takes them out."""
    _names_axes: ClassVar[bool] = True
    """Whether a tensor's axes are N, C and so on, so that its layout has a name."""

    @classmethod
    def _completed(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The fields, from what JSON gave."""
        raise NotImplementedError

    @classmethod
    def _spelt_names(cls, direction: str) -> Mapping[str, str]:
        """The fields that go by another name in this direction."""
        return {}

    @classmethod
    def _from_spelt(cls, given: dict[str, Any]) -> Self:
        return cls(**given)

    def _spelt_value(self, name: str) -> Any:
        return getattr(self, name)

    def _spelt(self, omitted: tuple[Written, ...]) -> Iterator[tuple[str, Any, FieldKind | None]]:
        names = self._spelt_names(self.direction)
        for each in _fields_of(type(self)):
            value = self._spelt_value(each.name)
            if each.name != "direction" and not (each.written in omitted and value == each.default):
                yield names.get(each.name, each.name), value, each.kind

    @cached_property
    def network_config(self) -> str:
        words = [self.operation, self.direction]
        for name, value, kind in self._spelt((Written.WHEN_SET, Written.IN_JSON_OR_WHEN_SET)):
            words.append(f"{name}:{kind.as_text(value) if kind else _as_text(value, self._names_axes)}")
        return "-".join(words)

    @classmethod
    def from_network_config(cls, text: str) -> Self:
        direction, texts = values.split_network_config(text)
        names, declared = cls._spelt_names(direction), _fields_of(cls)
        by_name = {names.get(each.name, each.name): each for each in declared if each.name != "direction"}
        given = {"direction": direction} | read_fields(by_name, texts, "the network config")
        if missing := [name for name, each in by_name.items() if not each.written and each.name not in given]:
            raise ProblemError(f"the network config lacks {', '.join(sorted(missing))}")
        return cls._from_spelt(given)

    def to_json(self) -> dict[str, Any]:
        spelt = {
            name: kind.as_json(value) if kind else as_json(value, self._names_axes)
            for name, value, kind in self._spelt((Written.WHEN_SET,))
        }
        return {"operation": self.operation, "direction": self.direction, **spelt}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Self:
        given = dict(_json_model(cls).read(value))
        del given["operation"]
        given |= {each.name: each.kind.from_json(given[each.name]) for each in _fields_of(cls) if each.kind}
        return cls._from_spelt(cls._completed(given))


def read_fields(by_name: Mapping[str, DeclaredField], texts: Iterable[tuple[str, str]], whole: str) -> dict[str, Any]:
    """The values of the fields that are named, from their texts. `whole` is what a message says that they are in."""
    given = {}
    for name, value in texts:
        if name not in by_name or by_name[name].name in given:
            raise ProblemError(f"{whole} has an unknown or repeated field {values.shown(name)}")
        try:
            given[by_name[name].name] = by_name[name].read(value)
        except ValueError as error:
            raise ProblemError(f"field {name} of {whole}: {error}") from None
    return given


def _as_text(value: Any, names_axes: bool) -> object:
    match value:
        case Tensor():
            return values.write_tensor(value, names_axes)
        case tuple():
            return values.joined(value)
        case bool():
            return int(value)
    return value


def as_json(value: Any, names_axes: bool = True) -> object:
    match value:
        case Tensor():
            return values.tensor_json(value, names_axes)
        case tuple():
            return list(value)
        case DType():
            return value.value
    return value


@cache
def declared_fields(declaring: Any) -> list[DeclaredField]:
    """Those of a dataclass that are spelt, in their order."""
    hints, declared = get_type_hints(declaring, include_extras=True), []
    for each in fields(declaring):
        kind, *marks = get_args(hints[each.name]) if get_origin(hints[each.name]) is Annotated else [hints[each.name]]
        if (written := next((mark for mark in marks if isinstance(mark, Written)), None)) is Written.NEVER:
            continue
        if get_origin(kind) in (Union, UnionType):
            (kind,) = set(get_args(kind)) - {NoneType}
        if own := next((mark for mark in marks if isinstance(mark, FieldKind)), None):
            read, json_type = own.read, own.json_type
        elif get_origin(kind) is Literal:
            read, json_type = values.one_of({name: name for name in get_args(kind)}), kind
        else:
            read, json_type = _KINDS[kind]
        default = next((mark.value for mark in marks if isinstance(mark, JsonDefault)), each.default)
        in_json = json_type if default is not None else json_type | None, ... if default is MISSING else default
        declared.append(DeclaredField(each.name, each.default, written, read, in_json, own))
    return declared


@cache
def _fields_of(problem_class: Any) -> list[DeclaredField]:
    classes = filter(None, (problem_class, problem_class._shorthand))
    declared = {each.name: each for declaring in classes for each in declared_fields(declaring)}
    middle = (name for name in declared if name not in problem_class._trailing)
    return [declared[name] for name in dict.fromkeys((*problem_class._leading, *middle, *problem_class._trailing))]


@cache
def _json_model(problem_class: Any) -> type[JsonModel]:
    declared = {"operation": (Literal[problem_class.operation], ...)}
    declared |= {each.name: each.in_json for each in _fields_of(problem_class)}
    declared |= {name: (kind | None, None) for name, kind in problem_class._json_only.items()}
    return create_model(f"Json{problem_class.__name__}", __base__=JsonModel, **declared)  # type: ignore[call-overload,no-any-return]
