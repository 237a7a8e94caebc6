"""Finds in every mode on a perf db and a device, and tuning jobs. `LocalClient` uses them without a service."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hipfind.engine.local import LocalClient

__all__ = ["LocalClient"]


def __getattr__(name: str) -> Any:
    """It is imported on first use, so that a command that only reads `settings` starts at once."""
    if name != "LocalClient":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hipfind.engine.local import LocalClient

    return LocalClient
