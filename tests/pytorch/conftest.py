"""Fixtures for the PyTorch layer, on the cpu device or, with TEST_TORCH_DEVICE=cuda, on a GPU."""

import os
from contextlib import nullcontext
from importlib.util import find_spec

import pytest

from support.tools import require


@pytest.fixture(autouse=True)
def fresh_process(tmp_path, monkeypatch):
    """No test sees another's settings, perf db or report."""
    require(find_spec("torch"), "needs PyTorch")
    import torch

    import hipfind.torch
    from hipfind.torch.replay import library
    from hipfind.torch.tally import NOTES, ROWS

    library.request(wait=True)
    assert library.loaded, NOTES
    monkeypatch.setenv("HIPFIND_DB", str(tmp_path / "perf.db"))
    device = os.environ.get("TEST_TORCH_DEVICE", "cpu")
    monkeypatch.setenv("HIPFIND_DEVICE", "cpu" if device == "cpu" else "auto")
    torch._C._set_cudnn_allow_tf32(False)  # importing PyTorch's sample inputs forbids the usual assignment
    torch.manual_seed(0)
    ROWS.clear()
    with torch.device(device) if device != "cpu" else nullcontext():
        yield
    hipfind.torch.disable()


@pytest.fixture
def unmeasured(monkeypatch):
    """Dynamic kernels run everything, which needs few compiles."""
    monkeypatch.setenv("HIPFIND_MODE", "fast")
    monkeypatch.setenv("HIPFIND_BASELINE", "0")


@pytest.fixture
def no_compiled_graphs():
    import torch

    torch._dynamo.reset()
