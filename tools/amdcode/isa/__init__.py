"""Counts read from a disassembly. None of them is a timing."""
