"""Compiling an exported program with AOTInductor and hipfind's passes, and writing the package."""

from __future__ import annotations

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._inductor import compile_fx, config
from torch._inductor.package import package_aoti
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from hipfind.kernels.errors import HipfindError
from hipfind.torch.compiled.buffers import write_in_place
from hipfind.torch.compiled.decompositions import Decompositions
from hipfind.torch.compiled.editing import editing
from hipfind.torch.compiled.instance_norms import is_group_norm
from hipfind.torch.compiled.layouts import propagate
from hipfind.torch.compiled.nodes import arguments, name_of, value
from hipfind.torch.compiled.offers import Offer, OfferContext, Taken
from hipfind.torch.compiled.rewriting import FusingPass, SharedPass
from hipfind.torch.exporting.constants import fold_operands
from hipfind.torch.exporting.contents import PackageContents
from hipfind.torch.exporting.layers import tune_and_choose
from hipfind.torch.exporting.lowering import lower_layers
from hipfind.torch.session import Session, session_for
from hipfind.torch.settings import TorchSettings

aten = torch.ops.aten
_REQUIRED_OPTIONS = {
    "aot_inductor.package": True,
    "aot_inductor.package_cpp_only": False,
    "aot_inductor.allow_stack_allocation": False,
}


class _TuningPass(FusingPass):
    def __call__(self, graph: Graph) -> None:
        super().__call__(graph)
        fold_operands(graph)

    def correct_strides(self, graph: Graph) -> bool:
        """`torch.export` traces with cuDNN and oneDNN off, where a convolution's result is channels first.

        The cache of fake tensors hands those strides on to AOTInductor's trace. That trace needs them, since the export
        has dropped each `contiguous()` that did nothing. Only here can a view become a copy.
        """
        FakeTensorMode.cache_clear()
        propagate(graph, before={}, stale={node for node in graph.nodes if name_of(node) == "convolution"})
        return True

    def context(self, graph: Graph) -> OfferContext:
        has_open_sizes = bool(has_free_symbols([value(node) for node in graph.find_nodes(op="placeholder")]))
        return replace(super().context(graph), is_frozen=True, has_only_short_steps=has_open_sizes)

    def take(self, offers: list[Offer]) -> Taken:
        return Taken(tune_and_choose(self._session, offers), untuned=())


class _LoweringPass(SharedPass):
    def __init__(self, session: Session, contents: PackageContents, users: Any) -> None:
        super().__init__(users)
        self._session, self._contents = session, contents

    def __call__(self, graph: Graph) -> None:
        super().__call__(graph)
        with editing(graph):
            write_in_place(graph)
        lower_layers(graph, self._session, self._contents)


def write_package(program: ExportedProgram, path: Path) -> None:
    """A file that is already there is replaced only by a whole package."""
    if not isinstance(program, ExportedProgram):
        raise HipfindError(f"export takes what torch.export.export returns, not a {type(program).__name__}")
    if program.example_inputs is None:
        raise HipfindError("the program has no example inputs, which AOTInductor needs")
    if path.suffix != ".pt2" or path.is_dir():
        raise HipfindError(f"a package is a file whose name ends in .pt2, which {path} is not")
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".hipfind-", dir=path.parent)
    except OSError as error:
        raise HipfindError(f"cannot write {path}: {error.strerror}") from error
    with scratch as folder:
        contents = PackageContents()
        files = _compile(program, contents)
        for name, content in contents.files.items():
            Path(folder, name).write_bytes(content)
            files.append(str(Path(folder, name)))
        package_aoti(str(Path(folder, path.name)), files)
        Path(folder, path.name).replace(path)
    if not contents.files:
        message = f"hipfind has put none of its kernels into {path}: hipfind.torch.report() says why"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def _compile(program: ExportedProgram, contents: PackageContents) -> list[Any]:
    """Returns Inductor's files, and adds hipfind's to `contents`."""
    session = session_for(TorchSettings.current())
    session.warm_up()
    module = program.module(check_guards=False)
    _as_group_norms(module)
    decompositions = Decompositions()
    options = _REQUIRED_OPTIONS | {
        "joint_custom_pre_pass": _TuningPass(decompositions, session, "", config.joint_custom_pre_pass),
        "post_grad_custom_post_pass": _LoweringPass(session, contents, config.post_grad_custom_post_pass),
    }
    if config.triton.autotune_at_compile_time is False:  # Inductor would first run the graph as Python
        options["triton.autotune_at_compile_time"] = True
    # AOTInductor, unlike the rest of Inductor, has no parameter for the table.
    with (
        session.compiling(),
        torch.no_grad(),
        mock.patch.object(compile_fx, "select_decomp_table", lambda: decompositions),
    ):
        return list(torch._inductor.aot_compile(module, *program.example_inputs, options=options))


def _as_group_norms(module: GraphModule) -> None:
    """What `compiled/instance_norms.py` does for Dynamo's graphs."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=aten.instance_norm.default):
        call, y = arguments(node), value(node)
        given = [value(each) for each in node.all_input_nodes]
        if all(getattr(each, "dtype", None) == y.dtype for each in given) and is_group_norm(call, y):
            with graph.inserting_before(node):
                x = graph.call_function(aten.contiguous.default, (call["input"],))
            node.target, node.kwargs = aten.group_norm.default, {}
            node.args = x, y.shape[1], call["weight"], call["bias"], call["eps"]
    module.recompile()
