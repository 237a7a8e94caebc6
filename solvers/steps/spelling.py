"""A list of steps in a network config, as in `bias.dtype=bf16,relu,statistics.per=image`, and in JSON.

There it is a list of names, or for a step with options of objects such as `{"step": "statistics", "per": "image"}`.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from inspect import getdoc
from typing import Any

from pydantic import create_model

from hipfind.solvers.common.activation import ACTIVATIONS
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.spelling.declared import FieldKind, as_json, declared_fields, read_fields
from hipfind.solvers.spelling.values import JsonModel, shown
from hipfind.solvers.steps.element_wise import Activate, Bias, Factor, Gate, InferenceBatchnorm, Residual, Scale
from hipfind.solvers.steps.gradients import Mask, NormSums
from hipfind.solvers.steps.reshaping import Glu, MaxPool, Pad
from hipfind.solvers.steps.statistics import Statistics
from hipfind.solvers.steps.step import FusedStep, ListName, StepList, option_text

_KINDS = (Scale, Bias, InferenceBatchnorm, Factor, Residual, Gate, Pad, Glu, MaxPool, Statistics, Mask, NormSums)
_BY_NAME: dict[str, Any] = {kind.name: kind for kind in _KINDS}
_ACTIVATIONS: dict[str, FusedStep] = {name: Activate(name) for name in ACTIVATIONS[1:]}
STEP_NAMES = (*_BY_NAME, *_ACTIVATIONS)


def _kind(name: object) -> Any:
    if isinstance(name, str) and name in _ACTIVATIONS:
        raise ProblemError(f"the step {name} has no options")
    if not isinstance(name, str) or name not in _BY_NAME:
        raise ProblemError(f"a step is one of {', '.join(STEP_NAMES)}, not {shown(name)}")
    return _BY_NAME[name]


def _from_text(text: str) -> FusedStep:
    if text in _ACTIVATIONS:
        return _ACTIVATIONS[text]
    name, *options = text.split(".")
    kind, texts = _kind(name), [option.partition("=")[::2] for option in options]
    by_name = {each.name: each for each in declared_fields(kind)}
    given = read_fields(by_name, texts, f"the step {name}")
    if missing := [each.name for each in by_name.values() if each.in_json[1] is ... and each.name not in given]:
        raise ProblemError(f"the step {name} lacks {', '.join(missing)}")
    step: FusedStep = kind(**given)
    return step


def _as_text(step: FusedStep) -> str:
    name, options = step.spelling
    return ".".join([name, *(f"{option}={option_text(value)}" for option, value in options.items())])


@cache
def _json_model(kind: Any) -> type[JsonModel]:
    declared = {each.name: each.in_json for each in declared_fields(kind)}
    return create_model(f"Json{kind.__name__}", __base__=JsonModel, **declared)  # type: ignore[call-overload,no-any-return]


def _from_json(value: object) -> FusedStep:
    options = dict(value) if isinstance(value, Mapping) else {"step": value}
    name = options.pop("step", None)
    if isinstance(name, str) and name in _ACTIVATIONS and not options:
        return _ACTIVATIONS[name]
    kind = _kind(name)
    try:
        step: FusedStep = kind(**dict(_json_model(kind).read(options)))
    except ProblemError as error:
        raise ProblemError(f"in the step {name}, {error}") from None
    return step


def step_json(step: FusedStep) -> object:
    name, options = step.spelling
    return {"step": name, **{option: as_json(value) for option, value in options.items()}} if options else name


def steps_json(steps: StepList) -> list[object]:
    """The value of a problem's JSON field `loads` or `stores`."""
    return list(map(step_json, steps))


def steps_from_json(values: list[Any]) -> StepList:
    return tuple(map(_from_json, values))


def _object_schema(kind: Any) -> dict[str, Any]:
    schema = _json_model(kind).model_json_schema()
    named, options = schema.pop("$defs", {}), schema["properties"].items()
    inlined = {name: named.get(option.pop("$ref", "").rpartition("/")[2], {}) | option for name, option in options}
    return schema | {
        "title": kind.name,
        "description": getdoc(kind),
        "properties": {"step": {"const": kind.name}, **inlined},
        "required": ["step", *schema.get("required", ())],
    }


def step_schema(list_name: ListName) -> dict[str, Any]:
    """The JSON Schema of one step of that list."""
    kinds = {kind.name: _object_schema(kind) for kind in _KINDS if list_name in kind.lists}
    names = [*(name for name, schema in kinds.items() if schema["required"] == ["step"]), *_ACTIVATIONS]
    by_name = {"type": "string", "enum": names, "description": "A step with its default options."}
    activation = {"type": "object", "properties": {"step": {"enum": [*_ACTIVATIONS]}}, "required": ["step"]}
    return {"anyOf": [by_name, *kinds.values(), activation | {"additionalProperties": False}]}


STEP_LIST = FieldKind(
    read=lambda text: tuple(map(_from_text, text.split(","))),
    json_type=list[Any],
    from_json=steps_from_json,
    as_text=lambda steps: ",".join(map(_as_text, steps)),
    as_json=steps_json,
)
