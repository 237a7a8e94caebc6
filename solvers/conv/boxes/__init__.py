"""Convolutions for GPUs that copy whole boxes of a tensor by themselves (see platform/bulk.h)."""
