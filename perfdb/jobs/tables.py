"""The tables of jobs and workers. They alone say what state a job is in."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, ForeignKey, Index, Integer, Table, Text, false

from hipfind.perfdb.db.tables import metadata

jobs = Table(
    "jobs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("state", Text, nullable=False, index=True),
    Column("device", Text, nullable=False),  # a key of `devices`
    Column("effort", Text, nullable=False),
    Column("budget_s", Double),
    Column("priority", Integer, nullable=False),
    Column("fingerprint", Text, nullable=False, index=True),  # equal for jobs that ask for the same work
    Column("skipped", JSON, nullable=False),
    Column("skipped_counts", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("ended_at", Double),
    Column("baseline", Boolean, nullable=False, server_default=false()),
    Column("notes", JSON),
)

# One for each distinct problem of a job.
tasks = Table(
    "job_tasks",
    metadata,
    Column("job_id", Text, ForeignKey("jobs.id"), primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    Column("network_config", Text, nullable=False),
    Column("line", BigInteger, nullable=False),
    Column("calls", BigInteger, nullable=False),
    Column("state", Text, nullable=False),
    Column("hope_us", Double, nullable=False),  # calls times the gain that a search can be expected to bring
    Column("spent_s", Double, nullable=False),
    Column("limit_s", Double),  # while a search holds a share of the budget: the spent_s at which it stops
    Column("trials", Integer, nullable=False),
    Column("before_solver", Text),
    Column("before_config", JSON(none_as_null=True)),
    Column("before_us", Double),
    Column("solver", Text),
    Column("after_us", Double),
    Column("error", Text),
    Column("baseline_us", Double),
    Index("ix_job_tasks_order", "job_id", "state", "hope_us"),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("host", Text, nullable=False),
    Column("device", JSON(none_as_null=True), nullable=False),  # a whole Device
    Column("started_at", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
)
