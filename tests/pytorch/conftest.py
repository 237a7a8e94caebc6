"""Fixtures for the PyTorch layer, on the cpu device or, with TEST_TORCH_DEVICE=cuda, on a GPU."""

import os
from importlib.util import find_spec

import pytest

from support.tools import require


@pytest.fixture(scope="session")
def shared_db(tmp_path_factory):
    return tmp_path_factory.mktemp("shared") / "perf.db"


@pytest.fixture(autouse=True)
def fresh_process(tmp_path, monkeypatch):
    """No test sees another's settings or report."""
    require(find_spec("torch"), "needs PyTorch")
    import torch

    import hipfind.torch
    from hipfind.kernels import runtime
    from hipfind.torch.dispatch import building, tally

    runtime.library(), building.fetch_or_build(None)
    monkeypatch.setenv("HIPFIND_DB", str(tmp_path / "perf.db"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))  # a job that asks a service keeps its families there
    device = os.environ.get("TEST_TORCH_DEVICE", "cpu")
    monkeypatch.setenv("HIPFIND_DEVICE", "cpu" if device == "cpu" else "auto")
    torch._C._set_cudnn_allow_tf32(False)  # importing PyTorch's sample inputs forbids the usual assignment
    torch.manual_seed(0)
    tally.forget()
    torch.set_default_device(device if device != "cpu" else None)
    yield
    hipfind.torch.disable()


@pytest.fixture
def unmeasured(monkeypatch, shared_db):
    """Families run everything, which needs few compiles. The tests share them."""
    monkeypatch.setenv("HIPFIND_MODE", "fast")
    monkeypatch.setenv("HIPFIND_BASELINE", "0")
    monkeypatch.setenv("HIPFIND_DB", str(shared_db))


@pytest.fixture
def no_compiled_graphs():
    import torch

    torch._dynamo.reset()
