"""Small, awkward reductions that between them reach every solver and kernel."""

EXAMPLES = (
    "reducefp16 -D 3,5,211 -R 0,2 -O 3 -I 1",  # rows that start and end inside vectors
    "reducefp16 -D 139,19 -R 0 -O 3 -I 1",  # columns that only a split can read in vectors, with a tail
    "reduce -D 2,37,3,24 -R 1 -O 7 -A 0.5 -B 2",  # columns in whole vectors, added to the old output
)
