"""Every table of the perf db. Importing a module that defines tables adds them to `metadata`."""

import hipfind.perfdb.jobs.tables
import hipfind.perfdb.miopen.tables
import hipfind.perfdb.predict.tables  # noqa: F401
from hipfind.perfdb.db.tables import metadata

__all__ = ["metadata"]
