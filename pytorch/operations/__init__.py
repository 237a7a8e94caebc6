"""One binding for each operator: the problems in a call of it, and the forms of its outputs."""

from hipfind.torch.operations import conv, norms, pooling, reductions, row_norms

EAGER_BINDINGS = (*conv.BINDINGS, *norms.BINDINGS, *row_norms.BINDINGS, *pooling.BINDINGS, *reductions.BINDINGS)
