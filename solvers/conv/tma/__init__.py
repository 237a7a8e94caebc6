"""The solvers that load with Hopper's TMA, and run on no other GPU."""
