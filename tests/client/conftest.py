"""Invokers built on the cpu device, with no service."""

from importlib.util import find_spec

import pytest

from hipfind.client import Invoker
from hipfind.kernels.build import BuildParams, Program
from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import ScalarArg, WorkspacePart
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.plan import Plan, Step, Workspace, integers, tensor_arg
from support.solver_checks import finder
from support.tools import require


@pytest.fixture
def torch():
    require(find_spec("torch"), "needs PyTorch")
    return pytest.importorskip("torch")


@pytest.fixture(scope="session")
def row_sums(tmp_path_factory):
    """Makes an invoker for y = alpha * x.sum(1) on a 4x8 x, in two launches that meet in the workspace."""
    file = tmp_path_factory.mktemp("kernels") / "row_sums.hip"
    file.write_text("""
        HF_KERNEL(add, 4, const T* x, float* sums, int width) {
            sums[threadIdx.x] = 0;
            for (int i = 0; i < width; ++i) sums[threadIdx.x] += hf::convert<float>(x[threadIdx.x * width + i]);
        }
        HF_KERNEL(scale, 4, const float* sums, T* y, float alpha) {
            y[threadIdx.x] = hf::convert<T>(alpha * sums[threadIdx.x]);
        }""")

    def make(dtype=DType.FP32, prepares=False):
        program, workspace = Program(file, BuildParams(T=dtype)), Workspace()
        sums, alpha = workspace.take(16), ScalarArg(dtype=DType.FP32, scalar="alpha")
        part = WorkspacePart(workspace_offset=0, size_bytes=16) if prepares else None
        steps = [
            Step(program, "add", (1,), 4, [tensor_arg("x"), sums, integers(DType.INT32, 8)], prepares=part),
            Step(program, "scale", (1,), 4, [sums, tensor_arg("y"), alpha]),
        ]
        plan = Plan(steps, workspace.size_bytes)
        problem = {"operation": "reduce", "op": "add", "x": {"lengths": [4, 8], "dtype": dtype}, "axes": [1]}
        return Invoker(plan.invoker(parse_problem(problem), finder().device), finder().build(plan).__getitem__)

    return make
