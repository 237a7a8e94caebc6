"""`hipfind run` puts this folder first on PYTHONPATH, so that every Python process of the job starts here.

It enables hipfind once the program has imported PyTorch, and so costs a process that never does nothing.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType


class _TorchWatcher:
    """An import finder that finds PyTorch as the others would, and adds a step to its loading."""

    is_asking = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or self.is_asking:
            return None
        self.is_asking = True
        try:
            spec = find_spec(name)
        finally:
            self.is_asking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_enable(module: ModuleType) -> None:
                execute(module)
                _enable()

            spec.loader.exec_module = execute_and_enable  # type: ignore[method-assign]
        return spec


def _enable() -> None:
    try:
        from hipfind.torch.running import start

        start()
    except ImportError as error:
        print(f"hipfind is not enabled in {sys.executable}: {error}", file=sys.stderr)


def _run_the_hidden_one() -> None:
    """The environment may have a sitecustomize of its own."""
    here = os.path.dirname(__file__)  # noqa: PTH120 (pathlib is slow to import)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if (spec := PathFinder.find_spec("sitecustomize")) and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if os.environ.get("HIPFIND_RUN"):
    sys.meta_path.insert(0, _TorchWatcher())
_run_the_hidden_one()
