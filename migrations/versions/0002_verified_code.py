"""A trial keeps its invoker, hosts with different compilers keep their own searches, and baselines are stored.

Imported files that came without an origin are marked, and those of one Radeon are filed under one device.
"""

import json
import re

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
SEARCH_KEY = ("problem_id", "device_id", "solver", "effort", "limits", "solver_version", "source_hash", "compiler")
MOST_PROCESSORS = {"gfx1100": 48, "gfx1101": 30, "gfx1102": 16, "gfx1151": 20, "gfx1200": 16, "gfx1201": 32}


def upgrade() -> None:
    op.add_column("trials", sa.Column("prepared_time_us", sa.Double()))
    op.add_column("trials", sa.Column("margin_us", sa.Double(), nullable=False, server_default="0"))
    op.add_column("trials", sa.Column("alignment_bytes", sa.Integer(), nullable=False, server_default="16"))
    op.add_column("trials", sa.Column("invoker_json", sa.Text()))
    op.add_column("trials", sa.Column("merged", sa.Boolean(), nullable=False, server_default=sa.false()))
    _keep_served_invokers(op.get_bind())
    op.drop_table("answers")

    with op.batch_alter_table("searches") as searches:
        searches.add_column(sa.Column("merged", sa.Boolean(), nullable=False, server_default=sa.false()))
        searches.drop_constraint("pk_searches", type_="primary")
        searches.create_primary_key("pk_searches", list(SEARCH_KEY))

    op.create_table(
        "baselines",
        sa.Column("problem_id", ROW_ID, sa.ForeignKey("problems.id", name="fk_baselines_problem_id"), nullable=False),
        sa.Column("device_id", ROW_ID, sa.ForeignKey("devices.id", name="fk_baselines_device_id"), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("facts", sa.JSON(), nullable=False),
        sa.Column("measured_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("problem_id", "device_id", "version", name="pk_baselines"),
    )
    op.add_column("jobs", sa.Column("baseline", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("job_tasks", sa.Column("began_at", sa.Double()))
    op.add_column("job_tasks", sa.Column("baseline_us", sa.Double()))

    op.add_column("miopen_files", sa.Column("modified_at", sa.Double()))
    op.add_column("miopen_files", sa.Column("machine", sa.Text()))
    op.add_column("miopen_files", sa.Column("replaced_by", ROW_ID))
    _mark_uploads(op.get_bind())
    _refile_radeons(op.get_bind())


def _keep_served_invokers(connection: sa.Connection) -> None:
    """Format 0001 kept invokers only inside saved answers. Each now goes to the trial that it was served for."""
    code_ids = set(connection.scalars(sa.text("SELECT id FROM code_objects")))
    read = sa.text("SELECT body FROM answers WHERE problem_id = :problem_id AND device_id = :device_id")
    write = sa.text(
        "UPDATE trials SET invoker_json = :invoker WHERE problem_id = :problem_id AND device_id = :device_id"
        " AND solver = :solver AND config = :config AND time_us = :time_us"
    )
    for subject in connection.execute(sa.text("SELECT problem_id, device_id FROM answers")).mappings().all():
        for candidate in json.loads(bytes(connection.execute(read, dict(subject)).scalar_one()))["candidates"]:
            if all(launch["code"] in code_ids for launch in candidate["invoker"]["launches"]):
                config = json.dumps(candidate["config"], sort_keys=True, separators=(",", ":"))
                connection.execute(
                    write, {**subject, **candidate, "config": config, "invoker": json.dumps(candidate["invoker"])}
                )


def _mark_uploads(connection: sa.Connection) -> None:
    """Format 0001 made up an origin from a digest or a date. Files that were sent together stay together by date."""
    mark = sa.text("UPDATE miopen_files SET machine = origin, modified_at = imported_at WHERE origin = :origin")
    for origin in connection.scalars(sa.text("SELECT DISTINCT origin FROM miopen_files")).all():
        if re.fullmatch(r"upload-(?:[0-9a-f]{12}|[l-z][0-9a-z]{7})(?:/.*)?", origin):
            connection.execute(mark, {"origin": origin})
    for table in ("miopen_find_records", "miopen_perf_records"):  # an unfinished import was counted as empty
        count = f"SELECT count(*) FROM {table} WHERE file_id = miopen_files.id"
        connection.execute(sa.text(f"UPDATE miopen_files SET records = ({count}) WHERE sha256 = '' AND ({count}) > 0"))


def _refile_radeons(connection: sa.Connection) -> None:
    """Format 0001 took a count of compute units, as in gfx115128, for one of work-group processors."""
    files = sa.text("SELECT device_id, key, miopen_files.name FROM miopen_files JOIN devices ON devices.id = device_id")
    moves: dict[tuple[int, str], list[bool]] = {}
    for device_id, key, name in connection.execute(files).all():
        if (found := re.fullmatch(r"(gfx1(?:[01]..|20.)):([0-9]*[02468])", key)) is not None:
            arch, count = found[1], int(found[2])
            counts_units = count > MOST_PROCESSORS.get(arch, count) or f"{arch}{count:x}" in name
            moves.setdefault((device_id, f"{arch}:{count // 2}"), []).append(counts_units)
    for (device_id, key), verdicts in sorted(moves.items(), key=lambda move: int(move[0][1].partition(":")[2])):
        if all(verdicts):
            _move_imports(connection, device_id, key)


def _move_imports(connection: sa.Connection, old: int, key: str) -> None:
    def run(statement: str) -> None:
        connection.execute(sa.text(statement), {"old": old, "new": new})

    add = "INSERT INTO devices (key, name) VALUES (:key, :key) ON CONFLICT DO NOTHING"
    connection.execute(sa.text(add), {"key": key})
    new = connection.scalar(sa.text("SELECT id FROM devices WHERE key = :key"), {"key": key})
    namesake = " AND ".join(f"other.{name} = miopen_files.{name}" for name in ("origin", "name", "version", "kind"))
    run(
        "UPDATE miopen_files SET origin = origin || '/' || id WHERE device_id = :old"
        f" AND EXISTS (SELECT 1 FROM miopen_files AS other WHERE other.device_id = :new AND {namesake})"
    )
    run("UPDATE miopen_files SET device_id = :new WHERE device_id = :old")
    run(
        "DELETE FROM results WHERE device_id = :new AND library = 'miopen' AND EXISTS (SELECT 1 FROM results AS other"
        " WHERE other.problem_id = results.problem_id AND other.device_id = :old AND other.library = 'miopen'"
        " AND (results.time_us IS NULL OR other.time_us < results.time_us))"
    )
    for table in ("results", "demand"):
        run(
            f"UPDATE {table} SET device_id = :new WHERE device_id = :old AND library = 'miopen' AND NOT EXISTS"
            f" (SELECT 1 FROM {table} AS other WHERE other.problem_id = {table}.problem_id"
            " AND other.device_id = :new AND other.library = 'miopen')"
        )
        run(f"DELETE FROM {table} WHERE device_id = :old AND library = 'miopen'")
    run(
        "DELETE FROM devices WHERE id = :old AND description IS NULL"
        " AND NOT EXISTS (SELECT 1 FROM demand WHERE device_id = :old)"
    )
