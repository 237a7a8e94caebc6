"""The stored families, each with its variants. Reading them measures nothing."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import Literal

import sqlalchemy as sa

from hipfind.engine.engine import Engine
from hipfind.engine.models import AnswerModel
from hipfind.kernels.errors import HipfindError
from hipfind.perfdb.db import tables
from hipfind.perfdb.results.families import Families, FamilyEntry
from hipfind.solvers.families.variant import Age, Variant

VariantState = Literal["current", "outdated", "merged"]


class VariantEntry(AnswerModel):
    solver: str
    config: dict[str, int]
    sizes: list[int]
    """The lengths of x at which it won, or was chosen."""
    time_us: float | None
    """At those sizes."""
    pytorch_time_us: float | None
    """Of PyTorch's first call at a new size, as a job measured it."""
    fixed: bool
    """Whether it was chosen without timing, for deterministic algorithms."""
    state: VariantState
    """An `outdated` one has another version, source or compiler. A `merged` one came from a file, without its code."""
    created_at: float


class FamilyRow(AnswerModel):
    family: str
    """The network config with * for each open length."""
    device: str
    variants: list[VariantEntry]
    """The newest first."""


class FamilyPage(AnswerModel):
    total: int
    families: list[FamilyRow]
    choices: dict[str, dict[str, int]]
    """How many of all the families each operation and each device has."""


def family_page(service: Engine, operation: str | None, device: str | None, limit: int, offset: int) -> FamilyPage:
    """Those with the newest variants come first."""
    subject = tables.devices.c.key, tables.families.c.family
    query = sa.select(*subject).select_from(tables.families.join(tables.devices)).group_by(*subject)
    with service.database.read() as connection:
        stored = connection.execute(query.order_by(sa.func.max(tables.families.c.created_at).desc(), *subject)).all()
    choices = {
        "operation": dict(sorted(Counter(_operation(row.family) for row in stored).items())),
        "device": dict(sorted(Counter(row.key for row in stored).items())),
    }
    chosen = [row for row in stored if operation in (None, _operation(row.family)) and device in (None, row.key)]
    rows = [_row(service, row.key, row.family) for row in chosen[offset : offset + limit]]
    return FamilyPage(total=len(chosen), families=rows, choices=choices)


def _operation(family: str) -> str:
    return family.partition("-")[0]


def _row(service: Engine, device: str, family: str) -> FamilyRow:
    def state_of(variant: Variant) -> VariantState:
        with suppress(HipfindError):  # this release may not know the device
            return "current" if variant.age(service.devices.resolve(device)) is Age.CURRENT else "outdated"
        return "outdated"

    def listed(entries: list[FamilyEntry], is_merged: bool) -> list[VariantEntry]:
        return [
            VariantEntry(
                solver=variant.solver,
                config=dict(variant.config),
                sizes=list(variant.sizes),
                time_us=variant.time_us,
                pytorch_time_us=variant.pytorch_time_us,
                fixed=variant.fixed,
                state="merged" if is_merged else state_of(variant),
                created_at=entry.created_at,
            )
            for entry in entries
            if (variant := Variant.from_json(entry.body))
        ]

    families = Families(service.database)
    variants = listed(families.of(device, family), False) + listed(families.merged(device, family), True)
    return FamilyRow(family=family, device=device, variants=sorted(variants, key=lambda each: -each.created_at))
