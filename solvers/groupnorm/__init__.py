"""Group normalisation: its problem, reference and solvers."""
