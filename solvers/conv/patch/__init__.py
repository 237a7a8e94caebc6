"""Convolution with a patch of the input kept in LDS."""
