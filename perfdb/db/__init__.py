"""Opening, backing up, checking and pruning a perf db."""
