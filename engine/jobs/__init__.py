"""Durable tuning jobs, and the fleet of workers that shares a perf db."""
