"""Tools that build, read and emulate the machine code of AMD GPUs on a machine that has none. See docs/amd.md."""
