"""One module per revision. Alembic skips this file, which makes the folder part of the package."""
