"""AMD's real compiler builds every solver's default config, and the code objects are as meant."""

from itertools import cycle
from math import prod
from unittest.mock import ANY

import pytest

from amdcode.listing import disassemble
from hipfind.kernels.build import BuildParams, Program
from hipfind.kernels.device import AMD_ARCHS, MORE_AMD_ARCHS
from hipfind.kernels.dtypes import DType
from hipfind.kernels.errors import CompileError
from hipfind.kernels.invoker import ConstantArg, ScalarArg
from hipfind.kernels.resources import amd_metadata, read_resources
from hipfind.solvers.conv.patch.solver import ConvPatch
from hipfind.solvers.find.messages import VERIFY_PROGRAM
from hipfind.solvers.parse import parse_problem
from support.rocm import AMD_SOLVERS, NVIDIA_SOLVERS, amd_device, applicable_problems, build, default_candidate
from support.tools import is_spared_twin


def kind_and_size(arg):
    if arg == ConstantArg(dtype=DType.UINT64, value=0):  # a null pointer, or a number
        return ANY, 8
    if isinstance(arg, ConstantArg | ScalarArg):
        values = getattr(arg, "value", 0)
        return "by_value", arg.dtype.size * (len(values) if isinstance(values, tuple) else 1)
    return "global_buffer", 8


def builds():
    """Each solver is built for gfx942 and one other target. The emulator's test builds it for all the main ones."""
    others = cycle(arch for arch in (*AMD_ARCHS, *MORE_AMD_ARCHS) if arch != "gfx942")
    for solver in AMD_SOLVERS:
        for arch in ("gfx942",) if is_spared_twin(solver) else ("gfx942", next(others)):
            yield pytest.param(arch, solver, id=f"{arch}-{solver.id}")


@pytest.mark.parametrize(("arch", "solver"), list(builds()))
def test_the_default_config_builds_fits_and_does_not_spill(arch, solver):
    device = amd_device(arch)
    problem, chosen = default_candidate(solver, device)
    programs = chosen.plan.programs(device)
    codes = {code_id: build(program, device) for code_id, program in programs.items()}

    for launch in chosen.plan.invoker(problem, device).launches:
        where = f"{launch.kernel} with {chosen.config} on {problem.network_config}"
        kernel = amd_metadata(codes[launch.code])[launch.kernel]
        assert (kernel[".vgpr_spill_count"], kernel[".private_segment_fixed_size"]) == (0, 0), f"{where} spills"
        assert kernel[".wavefront_size"] == device.target.wave_size, where
        assert kernel[".group_segment_fixed_size"] + launch.lds_bytes <= device.target.lds_bytes, where
        assert prod(launch.block) <= kernel[".max_flat_workgroup_size"], where
        declared = [(arg[".value_kind"], arg[".size"]) for arg in kernel[".args"] if "hidden" not in arg[".value_kind"]]
        assert list(map(kind_and_size, launch.args)) == declared, where

    meant = [code_id for code_id, program in programs.items() if '"matrix.h"' in program.source(device.target)]
    if meant and problem.dtype.size == 2:
        mnemonic = "v_mfma_f32" if arch.startswith("gfx9") else "v_wmma_f32"
        assert any(mnemonic in disassemble(codes[code_id]) for code_id in meant), "it has no matrix instruction"


def test_the_sums_of_a_strided_gradient_stay_in_registers():
    device = amd_device("gfx90a")
    problem = parse_problem("convfp16 -n 1 -c 32 -H 5 -W 7 -k 32 -y 3 -x 3 -p 1 -q 1 -u 2 -F 2")
    step = ConvPatch().plan(problem, device, ConvPatch().shortlist(problem, device)[0]).steps[-1]
    used = read_resources(build(step.program, device))[step.kernel]
    assert (used.static_lds_bytes, used.scratch_bytes) == (0, 0)


@pytest.mark.parametrize(("claim", "is_free"), [("hf::claim_lds();", True), ("", False)])
def test_a_kernel_that_claims_lds_has_no_private_array_put_there(tmp_path, claim, is_free):
    """`sole_lds` starts at address 0, so such an array would share its place with a tile."""
    (tmp_path / "lookup.hip").write_text(f"""#include "platform/lds_order.h"
        HF_KERNEL(lookup, 256, const int* index, float* out) {{
            {claim}
            struct {{ float number; char flag; }} own[2];
            for (int i = 0; i < 2; ++i) own[i] = {{out[i], char(index[i])}};
            own[index[threadIdx.x]].number = hf::sole_lds<float>()[threadIdx.x];
            out[threadIdx.x] = own[index[8]].number + own[index[9]].flag;
        }}""")
    code = build(Program(tmp_path / "lookup.hip", BuildParams()), amd_device("gfx942"))
    assert (read_resources(code)["lookup"].static_lds_bytes == 0) == is_free


@pytest.mark.parametrize("solver", NVIDIA_SOLVERS, ids=lambda solver: solver.id)
def test_the_solvers_that_are_left_out_apply_to_no_amd_target(solver):
    for arch in (*AMD_ARCHS, *MORE_AMD_ARCHS):
        assert list(applicable_problems(solver, amd_device(arch))) == []


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201", "gfx1030"])
def test_the_kernels_that_verify_build(arch):
    assert read_resources(build(VERIFY_PROGRAM, amd_device(arch)))


def test_an_array_that_cannot_stay_in_registers_shows_as_scratch(tmp_path):
    (tmp_path / "pick.hip").write_text("""
        HF_KERNEL(pick, 64, float* y, int at) {
            __shared__ volatile float shared[64];
            float own[500];
            for (int i = 0; i < 500; ++i) own[i] = y[i] + shared[i % 64];
            shared[at] = own[at];
        }""")
    used = read_resources(build(Program(tmp_path / "pick.hip", BuildParams()), amd_device("gfx942")))["pick"]
    assert used.scratch_bytes >= 2000
    assert used.static_lds_bytes == 256


def test_an_error_names_its_file_and_line(tmp_path):
    (tmp_path / "wrong.hip").write_text("\nHF_KERNEL(wrong, 64, float* y) { *y = missing; }")
    with pytest.raises(CompileError, match=r"wrong.hip:2:.*missing"):
        build(Program(tmp_path / "wrong.hip", BuildParams()), amd_device("gfx942"))
