"""Finds in every mode on a perf db and a device, and tuning jobs."""
