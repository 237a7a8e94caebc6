"""Settings and fixtures for all the tests."""

import atexit
import gc
import os
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support.tools import require

# The developer's own settings must not reach the tests or the processes that they start.
for name in [name for name in os.environ if name.startswith("HIPFIND_")]:
    del os.environ[name]
# One compile cache serves every test and every run: compiling is most of their time. Delete it for a cold run.
os.environ["HIPFIND_CACHE_DIR"] = str(Path(__file__).parent.parent / "build" / "test-cache")
# A job's default perf db must not be the developer's own.
os.environ["XDG_DATA_HOME"] = tempfile.mkdtemp(prefix="hipfind-test-data-")
atexit.register(shutil.rmtree, os.environ["XDG_DATA_HOME"], ignore_errors=True)
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # Inductor's vector code is slow to compile for the cpu
gc.set_threshold(50_000)  # as the command line does

settings.register_profile(
    "repeatable", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


@pytest.fixture
def postgres_url():
    """The URL of a new, empty database on the server that TEST_POSTGRES_URL names."""
    server = require(os.environ.get("TEST_POSTGRES_URL"), "needs PostgreSQL: name a server in TEST_POSTGRES_URL")
    import psycopg

    database = f"hipfind_test_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {database}")
        yield f"{server.rpartition('/')[0]}/{database}"
        connection.execute(f"DROP DATABASE {database} WITH (FORCE)")
