"""Eager mode: PyTorch's own operators, replaced below autograd and autocast."""
