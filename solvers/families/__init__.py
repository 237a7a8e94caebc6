"""Families: problems with their batch and image lengths left open, and invokers that serve every such size."""

from hipfind.solvers.families.family import Family, Sizes, at_other_batch, sizes_of
from hipfind.solvers.families.variant import NoVariantError, Variant

__all__ = ["Family", "NoVariantError", "Sizes", "Variant", "at_other_batch", "sizes_of"]
