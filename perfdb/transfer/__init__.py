"""Moving results between perf dbs and files, and comparing them."""
