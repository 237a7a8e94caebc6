"""Problems, their references and solvers, and find."""
