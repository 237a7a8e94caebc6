"""The norms: one description and one reference, and solvers for each way in which statistics are shared."""
