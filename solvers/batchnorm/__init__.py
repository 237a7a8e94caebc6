"""Batch normalisation: its problem, reference and solvers."""
