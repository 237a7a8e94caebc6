"""Layer norm and RMS norm: each element behind a statistic has a scale of its own."""
