"""Alembic revisions of the perf db."""
