"""The HTTP API."""

from hipfind.perfdb.documented import describe_fields

describe_fields()
