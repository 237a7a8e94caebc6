"""Where answers come from and when problems are measured: the arguments of `enable`, and the variables behind them."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Self

from pydantic import TypeAdapter, ValidationError

from hipfind.kernels.errors import HipfindError

MODES = ("hybrid", "fast")
OLDEST_PYTORCH = (2, 11)


@dataclass(frozen=True)
class TorchSettings:
    url: str | None
    db: str | None
    """With neither this nor `url`, the perf db of this user and host."""
    mode: str | None
    """`hybrid` measures each problem at its first call, `fast` never, and None once it keeps coming back."""
    baseline: bool
    cpu: str | None
    """The cpu device's selector, if HIPFIND_DEVICE asks for that device."""

    @classmethod
    def read(
        cls,
        url: str | None = None,
        db: str | os.PathLike[str] | None = None,
        mode: str | None = None,
        baseline: bool | None = None,
    ) -> Self:
        """An argument that is None comes from its variable. A `db` that is given wins over HIPFIND_URL."""
        url = url or (None if db else _variable("URL"))
        db = None if url else os.fspath(db) if db else _variable("DB")
        mode = mode or _variable("MODE")
        if mode not in (None, *MODES):
            raise HipfindError(f"the mode (or HIPFIND_MODE) must be {' or '.join(MODES)}, or left out, not {mode!r}")
        switch = (_variable("BASELINE") or True) if baseline is None else baseline
        try:
            baseline = TypeAdapter(bool).validate_python(switch)
        except ValidationError:
            raise HipfindError(f"baseline (or HIPFIND_BASELINE) must be true or false, not {switch!r}") from None
        device = _variable("DEVICE") or ""
        return cls(url, db, mode, baseline, device if device.startswith("cpu") else None)


def _variable(name: str) -> str | None:
    return os.environ.get(f"HIPFIND_{name}", "").strip() or None


def require_pytorch() -> None:
    needed = f"hipfind.torch needs PyTorch {'.'.join(map(str, OLDEST_PYTORCH))} or later"
    try:
        import torch
    except ImportError as error:
        raise HipfindError(f"{needed}, which is not installed ({error})") from error
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_PYTORCH:
        raise HipfindError(f"{needed}, and this is {torch.__version__}")
