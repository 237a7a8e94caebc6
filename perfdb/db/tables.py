"""The perf db's core tables. Times of day are Unix seconds. A change here needs a revision in `migrations`."""

from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
    true,
)

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "ix": "ix_%(table_name)s_%(column_0_name)s",
    }
)

RowId = BigInteger().with_variant(Integer, "sqlite")  # SQLite numbers rows by itself only under this type name
OWN_LIBRARY = "hipfind"


def subject_columns(primary_key: bool = True) -> list[Column[Any]]:
    """The problem and the device that a row is about."""
    return [
        Column("problem_id", RowId, ForeignKey("problems.id"), primary_key=primary_key, nullable=False),
        Column("device_id", RowId, ForeignKey("devices.id"), primary_key=primary_key, nullable=False),
    ]


def _facet_columns() -> list[Column[Any]]:
    return [
        Column("operation", Text, nullable=False),
        Column("direction", Text, nullable=False),
        Column("dtype", Text, nullable=False),
        Column("layout", Text, nullable=False),
        Column("flops", Double, nullable=False),
    ]


clock = Table(
    "clock",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("tick", BigInteger, nullable=False),  # counts write transactions, in the order in which they commit
    Column("reset_tick", BigInteger, nullable=False),  # the last one that may have changed any answer at all
)

devices = Table(
    "devices",
    metadata,
    Column("id", RowId, primary_key=True),
    Column("key", Text, nullable=False, unique=True),  # the name, with the model appended where it is known
    Column("name", Text, nullable=False),  # gfx942:304
    Column("description", JSON(none_as_null=True)),  # a whole Device; NULL for one known from imported files only
)

problems = Table(
    "problems",
    metadata,
    Column("id", RowId, primary_key=True),
    Column("network_config", Text, nullable=False, unique=True),
    *_facet_columns(),
)

TRIAL_KEY = ("problem_id", "device_id", "solver", "solver_version", "source_hash", "compiler", "config")
"""A later measurement replaces one with the same key. Those of other versions and compilers stay beside it."""

trials = Table(
    "trials",
    metadata,
    Column("id", RowId, primary_key=True),
    *subject_columns(primary_key=False),
    Column("solver", Text, nullable=False),
    Column("solver_version", Integer, nullable=False),
    Column("source_hash", Text, nullable=False),
    Column("config", Text, nullable=False),  # JSON with sorted keys
    Column("outcome", Text, nullable=False),
    Column("time_us", Double),
    Column("spread_us", Double),
    Column("samples", Integer, nullable=False),
    Column("bound_us", Double),
    Column("max_error", Double),
    Column("workspace_bytes", BigInteger, nullable=False),
    Column("deterministic", Boolean, nullable=False),
    Column("dynamic", Boolean, nullable=False),
    Column("compile_s", Double, nullable=False),
    Column("message", Text, nullable=False),
    Column("driver", Text, nullable=False),
    Column("compiler", Text, nullable=False),
    Column("measured_at", Double, nullable=False),
    Column("prepared_time_us", Double),
    Column("margin_us", Double, nullable=False, server_default="0"),
    Column("alignment_bytes", Integer, nullable=False, server_default="16"),
    Column("invoker_json", Text),  # set only together with the code objects that it names
    Column("merged", Boolean, nullable=False, server_default=false()),
    Column("digest", Text),  # of the problem's network config and the invoker
    UniqueConstraint(*TRIAL_KEY),
)

# That a solver was given its whole turn on a problem, at an effort and under a caller's limits. Trials without such a
# row come from a find that was interrupted. They are not measured twice, and an answer from them has a note.
searches = Table(
    "searches",
    metadata,
    *subject_columns(),
    Column("solver", Text, primary_key=True),
    Column("effort", Text, primary_key=True),
    Column("limits", Text, primary_key=True),  # JSON with sorted keys
    Column("solver_version", Integer, primary_key=True, autoincrement=False),
    Column("source_hash", Text, primary_key=True),
    Column("compiler", Text, primary_key=True),
    Column("finished_at", Double, nullable=False),
    Column("merged", Boolean, nullable=False, server_default=false()),
)

# The winner under no limits, as of the last write. It repeats the problem's facets, so that lists filter and sort
# without a join. Answers are made from trials, never from this table.
results = Table(
    "results",
    metadata,
    *subject_columns(),
    Column("library", Text, primary_key=True),
    *_facet_columns(),
    Column("solver", Text),  # NULL where nothing has a valid time
    Column("config", Text),
    Column("time_us", Double),
    Column("workspace_bytes", BigInteger),
    Column("effort", Text),  # the greatest that was completed; NULL if none was, and for imported results
    Column("complete", Boolean, nullable=False, server_default=true()),  # false until a find has ended
    Column("updated_at", Double, nullable=False),
    Column("tick", BigInteger, nullable=False, index=True),  # lets other processes find what has changed
)

# Counts by kind read this index alone. Effort leads so that SQLite does not use it for a filter on the device, which
# would visit most of a large import in random order: a scan is four times as fast.
CENSUS_COLUMNS = ("effort", "device_id", "library", "operation", "direction", "dtype", "layout", "solver")
Index("ix_results_census", *results.c[CENSUS_COLUMNS])

# PyTorch's own time for a problem, or the reason that it has none.
baselines = Table(
    "baselines",
    metadata,
    *subject_columns(),
    Column("version", Text, primary_key=True),  # PyTorch's, followed by the baseline's settings
    Column("facts", JSON, nullable=False),  # a whole Baseline
    Column("measured_at", Double, nullable=False),
)

code_objects = Table(
    "code_objects",
    metadata,
    Column("id", Text, primary_key=True),
    Column("code", LargeBinary, nullable=False),
    Column("sha256", Text, nullable=False),
)

# What was found for a family: a problem whose batch and image lengths are left open.
families = Table(
    "families",
    metadata,
    Column("device_id", RowId, ForeignKey("devices.id"), primary_key=True, nullable=False),
    Column("family", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    Column("body", Text, nullable=False),  # JSON
    Column("code_ids", Text, nullable=False),  # between spaces
    Column("digest", Text, nullable=False),  # of the four columns above
    Column("created_at", Double, nullable=False),
    Column("merged", Boolean, nullable=False, server_default=false()),  # it came from a file, without its code
)

# Tuning that jobs left undone.
pending = Table(
    "pending",
    metadata,
    Column("device_id", RowId, ForeignKey("devices.id"), primary_key=True, nullable=False),
    Column("key", Text, primary_key=True),
    Column("body", Text, nullable=False),  # JSON
    Column("weight", Double, nullable=False),
)

# How often each problem was asked for. A hit was answered from stored results; anything else is a miss.
demand = Table(
    "demand",
    metadata,
    *subject_columns(),
    Column("library", Text, primary_key=True),
    Column("hits", BigInteger, nullable=False),
    Column("misses", BigInteger, nullable=False),
    Column("asked_at", Double, nullable=False),
)
