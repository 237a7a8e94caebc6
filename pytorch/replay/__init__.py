"""Repeating a settled call without Python, whose host time would outweigh the gain on small layers."""
