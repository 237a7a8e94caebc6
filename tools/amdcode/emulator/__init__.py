"""Runs AMD code objects on the host, one instruction at a time.

The emulator in tinygrad's repository does the arithmetic, the branches and most matrix instructions. Memory accesses
and exchanges between lanes are done here, so that every address is checked. Blocks run one after another, so timing,
caches, wait counts and races between blocks are not tested.
"""
