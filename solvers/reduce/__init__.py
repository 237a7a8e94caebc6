"""Reduction over any set of axes: its problem, reference and solvers."""
