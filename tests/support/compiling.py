"""Compiling with hipfind's back end, in tests."""

import socket

import torch


def compiled(model, **options):
    return torch.compile(model, backend="hipfind", fullgraph=True, **options)


def closed_port():
    """A port of this machine on which nothing listens."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
