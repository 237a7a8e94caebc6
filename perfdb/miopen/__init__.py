"""MIOpen's own databases: reading them, merging them, answering from them and writing them again."""
