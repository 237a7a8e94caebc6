"""Fixtures for the PyTorch layer, on the cpu device."""

from importlib.util import find_spec

import pytest

from support.tools import require


@pytest.fixture(autouse=True)
def fresh_process(tmp_path, monkeypatch):
    """No test sees another's settings, perf db or report."""
    require(find_spec("torch"), "needs PyTorch")
    import torch

    import hipfind.torch
    from hipfind.torch.tally import ROWS

    monkeypatch.setenv("HIPFIND_DB", str(tmp_path / "perf.db"))
    monkeypatch.setenv("HIPFIND_DEVICE", "cpu")
    torch.manual_seed(0)
    ROWS.clear()
    yield
    hipfind.torch.disable()


@pytest.fixture
def unmeasured(monkeypatch):
    """Dynamic kernels run everything, which needs few compiles."""
    monkeypatch.setenv("HIPFIND_MODE", "fast")
    monkeypatch.setenv("HIPFIND_BASELINE", "0")
