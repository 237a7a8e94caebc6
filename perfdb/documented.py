"""Models whose attributes' docstrings describe their fields in the API's schema.

Pydantic finds those by searching every loaded module as a class is defined, which beside PyTorch is slow. So only a
process that serves the API has them read.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic import BaseModel

_models: list[type[DocumentedModel]] = []


class DocumentedModel(BaseModel):
    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        _models.append(cls)


def describe_fields() -> None:
    """For the models that exist. Those that are defined later inherit the setting."""
    DocumentedModel.model_config["use_attribute_docstrings"] = True
    for model in _models:
        model.model_config["use_attribute_docstrings"] = True
        for owner in model.__mro__[: model.__mro__.index(DocumentedModel)]:
            for name, text in _docstrings(owner).items():
                model.model_fields[name].description = model.model_fields[name].description or text
        model.model_rebuild(force=True)


@cache
def _docstrings(model: type) -> dict[str, str]:
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(model))).body
    found = {}
    for pair in pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = inspect.cleandoc(text)
    return found
