"""Convolution on the vector units."""
