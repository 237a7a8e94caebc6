"""Recording a model's workload, by asking eager mode or the compile back end what it would run."""
