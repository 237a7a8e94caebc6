"""Where answers come from and when problems are measured: the arguments of `enable`, and the variables behind them."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

from hipfind.kernels.errors import HipfindError
from hipfind.kernels.folders import resolved
from hipfind.kernels.redaction import without_secrets

MODES = ("hybrid", "fast")
OLDEST_PYTORCH = (2, 11)
_SWITCHES = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", "off"), False),
}


@dataclass(frozen=True, repr=False)
class TorchSettings:
    url: str | None
    db: str | None
    """An absolute path or a URL. With neither this nor `url`, the perf db of this user and host."""
    mode: str | None
    """`hybrid` measures each problem at its first call, `fast` never, and None beside the job."""
    baseline: bool
    tf32: bool | None
    """None follows PyTorch's own flag, except on ROCm, where it is as False."""
    cpu: str | None
    """The cpu device's selector, if HIPFIND_DEVICE asks for that device."""
    strict: bool = False
    """Whether a call that has no stored answer raises. Nothing is then measured or compiled."""

    enabled: ClassVar[TorchSettings | None] = None
    """Those of the latest `enable` that has not ended."""

    @classmethod
    def current(cls) -> TorchSettings:
        return cls.enabled or cls.read()

    @classmethod
    def read(
        cls,
        url: str | None = None,
        db: str | os.PathLike[str] | None = None,
        mode: str | None = None,
        baseline: bool | None = None,
        tf32: bool | None = None,
        strict: bool | None = None,
    ) -> Self:
        """An argument that is None comes from its variable. A `db` that is given wins over HIPFIND_URL."""
        url = url or (None if db else _variable("URL"))
        db = None if url else os.fspath(db) if db else _variable("DB")
        if db and "://" not in db and without_secrets(db) == db:  # a mistyped URL must not become a file's name
            db = str(resolved(db))
        mode = mode or _variable("MODE")
        if mode not in (None, *MODES):
            raise HipfindError(f"the mode (or HIPFIND_MODE) must be {' or '.join(MODES)}, or left out, not {mode!r}")
        if is_strict := bool(_switch("strict", strict)):
            if mode == "hybrid":
                raise HipfindError("a strict job measures nothing, so its mode cannot be hybrid")
            mode = "fast"
        device = _variable("DEVICE") or ""
        cpu = device if device.startswith("cpu") else None
        compares = _switch("baseline", baseline) is not False
        return cls(url, db, mode, compares, _switch("tf32", tf32), cpu, is_strict)

    @cached_property
    def name(self) -> str:
        """Stands for these settings in a compiled graph, which Inductor writes to files that anyone may read."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:16]

    def __repr__(self) -> str:
        places = [place and without_secrets(place) for place in (self.url, self.db)]
        return f"TorchSettings{(*places, self.mode, self.baseline, self.tf32, self.cpu, self.strict)}"


def _variable(name: str) -> str | None:
    return os.environ.get(f"HIPFIND_{name}", "").strip() or None


def _switch(name: str, given: object) -> bool | None:
    if given is None and (given := _variable(name.upper())) is None:
        return None
    if (value := _SWITCHES.get(str(given).lower())) is None:
        raise HipfindError(f"{name} (or HIPFIND_{name.upper()}) must be true or false, not {given!r}")
    return value


def require_pytorch() -> None:
    needed = f"hipfind.torch needs PyTorch {'.'.join(map(str, OLDEST_PYTORCH))} or later"
    try:
        import torch
    except ImportError as error:
        raise HipfindError(f"{needed}, which is not installed ({error})") from error
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_PYTORCH:
        raise HipfindError(f"{needed}, and this is {torch.__version__}")
