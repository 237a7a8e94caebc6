"""Reading the perf db for people: counts, lists and what a problem's trials show. Nothing here writes or measures."""
