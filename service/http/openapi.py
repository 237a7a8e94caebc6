"""What the OpenAPI document says beyond the models' types: the steps that a problem's JSON object may list.

The routes take any object as a problem, and leave its checks to the operation that it names.
"""

from __future__ import annotations

from typing import Any

from hipfind.solvers.steps.spelling import step_schema

_COMPONENT = "#/components/schemas/{model}"
_TAKING_PROBLEMS = {"ParseRequest": "problem", "FindRequest": "problem", "BatchRequest": "problems"}
_EXAMPLE = {
    "operation": "conv",
    "x": {"lengths": [1, 8, 9, 9], "dtype": "fp32"},
    "w": {"lengths": [8, 8, 3, 3], "dtype": "fp32"},
    "loads": ["scale", "bias", "silu"],
    "stores": ["bias", {"step": "statistics", "per": "image"}],
}


def _list_of(model: str, description: str) -> dict[str, Any]:
    return {"type": "array", "items": {"$ref": _COMPONENT.format(model=model)}, "description": description}


def with_steps_described(document: dict[str, Any]) -> dict[str, Any]:
    """The document, in which each problem of a request now has the fields `loads` and `stores`."""
    schemas = document["components"]["schemas"]
    schemas |= {"LoadStep": step_schema("loads"), "StoreStep": step_schema("stores")}
    lists = {
        "loads": _list_of("LoadStep", "For a convolution or a Linear layer: the steps that change x as it is read."),
        "stores": _list_of("StoreStep", "For a convolution or a Linear layer: the steps that turn the sums into y."),
    }
    for model, name in _TAKING_PROBLEMS.items():
        field = schemas[model]["properties"][name]
        [as_object] = (each for each in field.get("items", field)["anyOf"] if each["type"] == "object")
        as_object |= {"properties": lists, "examples": [_EXAMPLE]}
    return document
