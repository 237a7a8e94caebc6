"""What runs a call now: hipfind's stand-in for PyTorch's kernels, in Python and, for calls that it has seen, in C++."""
