"""PyTorch on hipfind's kernels."""
