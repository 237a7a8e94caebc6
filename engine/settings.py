"""A service's settings. The command line fills them in from its flags and the HIPFIND_* variables."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

MIB = 2**20
DEFAULT_PORT = 8642
NO_DEVICE = "none"


@dataclass(frozen=True)
class Limits:
    """Each is set well above what a model's workload needs. A refusal names the limit that was passed."""

    max_body_bytes: int = 64 * MIB
    """A JSON request body."""
    max_upload_bytes: int = 1024 * MIB
    """Any other request body, as sent and again once decompressed."""
    max_json_depth: int = 32
    """Levels of nesting in a JSON request body."""
    max_batch_problems: int = 10_000
    """Problems in one batch find."""
    max_job_problems: int = 100_000
    """Distinct problems in one job."""
    max_queued_finds: int = 10_000
    """Finds that wait for the device."""
    max_queued_jobs: int = 1_000
    """Jobs that have not ended."""

    def batch_refusal(self, problems: int) -> str | None:
        """Why a batch of so many problems is refused, if it is."""
        limit = self.max_batch_problems
        return (
            f"the batch has {problems} problems, and the limit is {limit} (max_batch_problems)"
            if problems > limit
            else None
        )


@dataclass(frozen=True, kw_only=True)
class Settings:
    db: str = field(default="hipfind.db", repr=False)
    """A path or a URL, which may hold a password."""
    device: str = "auto"
    """A selector such as hip:0, or NO_DEVICE."""
    cache_dir: Path | None = None
    cache_bytes: int = 1024 * MIB
    compile_jobs: int | None = None
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    read_tokens: tuple[str, ...] = field(default=(), repr=False)
    write_tokens: tuple[str, ...] = field(default=(), repr=False)
    no_auth: bool = False
    allowed_hosts: tuple[str, ...] = ()
    drain_s: float = 20.0
    """How long a stopping service waits for requests under way."""
    limits: Limits = Limits()
    background: bool = True
    """Whether it does work that no request waits for. The private service behind one command does not."""
