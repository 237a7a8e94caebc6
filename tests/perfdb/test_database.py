"""Opening, refusing, migrating and backing up a perf db, and killing its writer."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from hipfind import migrations
from hipfind.perfdb.db import maintenance
from hipfind.perfdb.db.backup import back_up
from hipfind.perfdb.db.database import Database
from hipfind.perfdb.db.location import StoreError, database_url, shown_url
from hipfind.perfdb.db.schema import metadata
from hipfind.perfdb.results.store import Store
from support import killed_writer
from support.made_up import store_times
from support.row_sums import line


def execute(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def test_the_migrations_make_the_tables_that_the_code_declares(location):
    with Database(location, upgrade=False) as empty, empty.engine.begin() as connection:
        migrations.upgrade(connection)
        context = MigrationContext.configure(connection, opts={"compare_server_default": bool(empty.path)})
        assert compare_metadata(context, metadata) == []
        for name, table in metadata.tables.items():  # Alembic does not compare these
            key = sa.inspect(connection).get_pk_constraint(name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()
    scripts = ScriptDirectory.from_config(migrations.alembic_config()).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == migrations.REVISIONS


def test_a_new_file_is_in_wal_mode_whatever_its_name(tmp_path):
    path = tmp_path / "new folder" / "100% a?b#c.db"
    Database(path).close()
    assert execute(path, "PRAGMA journal_mode") == [("wal",)]


def overwrite_a_page(path):
    with path.open("r+b") as file:
        file.seek(3 * 4096)
        file.write(b"\xff" * 4096)


def another_programs(path):
    path.unlink()
    execute(path, "CREATE TABLE perf_db (id)")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("conv -n 1\n" * 100), "corrupt or is not a perf db"),
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "corrupt"),
        (overwrite_a_page, "corrupt"),
        (another_programs, "hipfind import"),
        (lambda path: path.chmod(0o444), "read-only"),
        (lambda path: execute(path, "UPDATE alembic_version SET version_num = '9999'"), "9999, from a newer hipfind"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_left_untouched(tmp_path, spoil, cause):
    Database(path := tmp_path / "perf.db").close()
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StoreError, match=cause) as refused:
        Database(path)
    assert str(path) in str(refused.value)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_a_url_is_shown_without_its_password():
    for url in ("postgresql://me:secret@host/name", "postgres://me@host/name?password=secret"):
        shown = shown_url(database_url(url))
        assert "secret" not in shown
        assert shown.endswith("@host/name")


def test_a_backup_holds_what_was_committed_while_a_write_is_under_way(store, solvers, device, tmp_path):
    store_times(store, device, line(2), plain=1.25)
    with store.database.write() as connection:
        connection.exec_driver_sql("DELETE FROM trials")
        back_up(store.database.url, copy := tmp_path / "copy")
    if store.database.path:
        assert execute(copy, "SELECT time_us FROM trials") == [(1.25,)]
    else:
        assert "\t1.25\t" in subprocess.check_output(["pg_restore", "-t", "trials", "-f", "-", copy], text=True)


def test_a_migration_comes_after_a_backup_and_one_that_fails_changes_nothing(
    store, location, solvers, device, tmp_path, monkeypatch
):
    def failing(connection):
        assert list(tmp_path.glob(f"*.format-{migrations.REVISIONS[-2]}.*.backup"))
        connection.exec_driver_sql("DROP TABLE trials")
        raise ZeroDivisionError

    store_times(store, device, line(2), plain=1.0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(migrations, "REVISIONS", (*migrations.REVISIONS, "next"))
    monkeypatch.setattr(migrations, "upgrade", failing)
    with pytest.raises(ZeroDivisionError):
        Database(location)
    assert maintenance.check(store.database).counts["trials"] == 1


def test_100_kills_during_writes_lose_no_acknowledged_result(tmp_path):
    path = tmp_path / "perf.db"
    command = [sys.executable, "-P", killed_writer.__file__, path, "100"]
    rounds = json.loads(subprocess.check_output(command, timeout=600))
    assert len(rounds) == 100
    assert all(rounds)
    stored = [time_us for (time_us,) in execute(path, "SELECT time_us FROM trials")]
    assert {number for acknowledged in rounds for number in acknowledged} <= set(stored)
    assert {stored.count(number) for number in stored} == {killed_writer.TRIALS_PER_WRITE}
    with Database(path) as database:
        assert maintenance.check(database).faults == []
        assert len(Store(database).changes(0).results) == len(set(stored))
