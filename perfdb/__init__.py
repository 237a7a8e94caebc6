"""The perf db: its tables, the store, MIOpen import and export, and prediction."""
