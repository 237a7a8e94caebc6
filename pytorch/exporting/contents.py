"""What hipfind adds to a package: its files, and the C++ table that describes each layer to package.hpp."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hipfind.kernels import runtime
from hipfind.solvers.steps.problem import ShortEpilogue
from hipfind.torch.compiled.nodes import value
from hipfind.torch.dispatch.launching import Kernel
from hipfind.torch.exporting.layers import ExportedLayer
from hipfind.torch.operations.conv import ConvOptions
from hipfind.torch.operations.steps import CallSteps

_HEADERS = (Path(runtime.__file__).with_name("hipfind.h"), Path(__file__).with_name("package.hpp"))


class PackageContents:
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        """By name. None may end in .so, which PyTorch's loader would take for the model."""
        self._rows: list[str] = []

    def add(
        self,
        layer: ExportedLayer,
        call: Mapping[str, Any],
        tensors: Sequence[str],
        in_place: Collection[str],
        numbers: Mapping[str, float],
    ) -> int:
        """Returns the layer's number. `call` has the operation's arguments by name.

        `tensors` are the names of those that the layer is given, and `in_place` those that no copy may stand for.
        """
        if not self.files:
            self.files["hipfind.launcher"] = runtime.library_path().read_bytes()
        kernels = [self._kernel(layer.winner, is_family=False)] if layer.winner else []
        kernels += [self._kernel(variant, is_family=True) for variant in layer.variants]
        operands = [[name, name in in_place] for name in tensors]
        switches = [call.get(name, False) for name in ("channels_last", "constant_weights")]
        has_height_added = len(layer.example.sizes) > value(call["x"]).dim()
        pytorch = _pytorch_form(call) if layer.is_dynamic else []
        self._rows.append(_literal([operands, numbers.items(), *switches, has_height_added, kernels, pytorch]))
        return len(self._rows) - 1

    def source(self) -> str:
        rows = "".join(f"    {row},\n" for row in self._rows)
        table = f"const std::vector<hipfind_package::Layer> hipfind_package::layers = {{\n{rows}}};\n"
        return "\n".join([*(header.read_text() for header in _HEADERS), table])

    def _kernel(self, kernel: Kernel, is_family: bool) -> list[Any]:
        codes = [[code_id, self._file(code, "code")] for code_id, code in kernel.invoker.codes.items()]
        return [kernel.solver, self._file(kernel.invoker.json_text.encode(), "invoker"), codes, is_family, kernel.sizes]

    def _file(self, content: bytes, kind: str) -> str:
        name = f"hipfind-{hashlib.sha256(content).hexdigest()[:32]}.{kind}"
        self.files[name] = content
        return name


def _pytorch_form(call: Mapping[str, Any]) -> list[Any]:
    """As package.hpp's `PyTorchForm`."""
    convolution = [call[name] for name in ConvOptions._fields] if "strides" in call else []
    if "steps" in call:
        return [convolution, 0, ShortEpilogue.among(CallSteps.read(call["steps"]).stores).activation]
    return [convolution, call["groups"], call["activation"]]


def _literal(item: Any) -> str:
    """In C++, with braces for a list."""
    if isinstance(item, str):
        return '"' + "".join(_escaped(byte) for byte in item.encode()) + '"'
    if isinstance(item, Iterable):
        return "{" + ", ".join(map(_literal, item)) + "}"
    return str(item).lower().replace("inf", "INFINITY").replace("nan", "NAN")


def _escaped(byte: int) -> str:
    return chr(byte) if bytes([byte]).isalnum() or byte in b"_-." else f"\\{byte:03o}"
