"""Batchnorm: all that share a statistic share a scale too."""
