"""The tuner: a process beside the job that looks answers up, and decides what to tune next and when.

It does not import PyTorch, and the job imports only `messages` from here.
"""
