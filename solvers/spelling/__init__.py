"""The ways to write a problem: driver lines, network configs, JSON and workloads."""
