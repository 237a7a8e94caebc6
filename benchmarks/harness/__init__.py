"""The parts of suite.py."""
