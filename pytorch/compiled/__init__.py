"""The torch.compile back end: fused problems as custom operations, in a graph that Inductor compiles."""
