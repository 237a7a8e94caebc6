"""Trained models. They can always be made again from the other tables."""

from sqlalchemy import BigInteger, Column, Double, LargeBinary, Table, Text

from hipfind.perfdb.db.tables import metadata

models = Table(
    "models",
    metadata,
    Column("learner", Text, primary_key=True),
    Column("device_key", Text, primary_key=True),
    Column("topic", Text, primary_key=True),
    Column("data_size", BigInteger, nullable=False),
    Column("data_mark", Text, nullable=False),
    Column("trained_at", Double, nullable=False),
    Column("body", LargeBinary, nullable=False),  # JSON, compressed with zlib
)
