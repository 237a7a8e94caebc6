"""Jobs, their tasks, and the workers that run them, as the perf db holds them."""
