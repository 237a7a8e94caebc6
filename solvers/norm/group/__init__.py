"""Group norm: a statistic covers a few scales, each with many elements."""
