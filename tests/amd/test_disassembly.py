"""The machine code of what a plain find tries first has the shape that it needs to be fast. Nothing here is timed."""

import re
from dataclasses import replace
from functools import cache

import pytest

from amdcode.isa.choices import LAYERS, first_choice
from amdcode.isa.counts import count
from amdcode.isa.flow import flow
from amdcode.listing import Category, disassemble, instructions
from hipfind.kernels.build import BuildParams, Program
from hipfind.kernels.device import MORE_AMD_ARCHS
from hipfind.kernels.resources import read_resources
from hipfind.solvers.common.pipeline import Pipeline
from hipfind.solvers.conv.direct.solver import ConvDirect
from hipfind.solvers.conv.igemm.solver import ConvIgemm
from hipfind.solvers.conv.patch.solver import ConvPatch
from hipfind.solvers.find import FindOptions, shortlist
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.plan import Step
from hipfind.solvers.steps import Activate, InferenceBatchnorm, Statistics
from support.rocm import amd_device, build
from support.tools import THOROUGH, thorough

DIRECTIONS = ("nhwc-bf16", "nhwc-bwd", "nhwc-wrw")
# hiprtc cannot build for gfx950, so that always gets clang.
CDNA = ("gfx90a", "gfx942", "gfx942 clang", "gfx950")
RDNA = ("gfx1100", "gfx1151", "gfx1201")


@cache
def counts_of(layer, target, last_launch=False, solver=None):
    arch, _, clang = target.partition(" ")
    device = amd_device(arch, bool(clang))
    choice = first_choice(layer, device, solver)
    step = choice.steps[-1] if last_launch else choice.main_step
    counts = count(step, build(step.program, device), device.target)
    assert (counts.scratch_bytes, counts.spilled_registers) == (0, 0)
    return counts


def assert_loads_are_hidden(counts):
    assert counts.is_matrix_loop
    assert (counts.early_waits, counts.guarded_loads) == (0, 0)
    assert counts.cover >= 0.75 * counts.categories[Category.MATRIX]
    assert counts.waves_per_simd >= 2
    assert counts.names["v_readfirstlane_b32"] <= 1, "the loads' scalar operands are in vector registers"


@pytest.mark.parametrize("layer", [*DIRECTIONS, "nchw-c128", "fp32"])
@pytest.mark.parametrize("target", CDNA)
def test_a_matrix_loop_keeps_cdnas_matrix_cores_busy(target, layer):
    counts = counts_of(layer, target)
    assert_loads_are_hidden(counts)
    assert counts.categories[Category.ACCUMULATOR_MOVE] == 0
    assert counts.bank_factor <= 1.1
    assert counts.early_lds_waits <= 2
    assert 2 not in counts.access_bytes[Category.LOAD]
    narrow_reads = counts.access_bytes[Category.LDS_READ].total() - counts.access_bytes[Category.LDS_READ][16]
    assert layer == "fp32" or narrow_reads == counts.names["ds_read_b64_tr_b16"]


@pytest.mark.parametrize("layer", [*DIRECTIONS, "video", *(("audio", "audio-up", "image-up") if THOROUGH else ())])
@pytest.mark.parametrize("target", RDNA)
def test_a_matrix_loop_on_rdna_hides_its_loads_and_reads_whole_fragments(target, layer):
    counts = counts_of(layer, target)
    assert_loads_are_hidden(counts)
    assert counts.access_bytes[Category.LDS_READ].keys() == {16}
    assert counts.bank_factor <= 1.25
    assert counts.anywhere("buffer_gl0_inv|global_inv|global_wb") == 0


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201", "gfx1201 clang"])
def test_a_barrier_on_rdna_follows_a_wait_for_all_of_lds(target):
    """The emulator finishes each access at once, so it would not miss this wait."""
    arch, _, clang = target.partition(" ")
    device = amd_device(arch, bool(clang))
    step = first_choice("nhwc-wrw", device).main_step
    marks = {Category.LDS_READ: "a", Category.LDS_WRITE: "a", Category.BARRIER: "B"}
    order = "".join(
        "w" if re.search(r"lgkmcnt\(0\)|s_wait_dscnt 0x0$", each.text) else marks.get(each.category, "")
        for each in instructions(disassemble(build(step.program, device), step.kernel))
    )
    assert "wB" in order
    assert "aB" not in order


PERSISTENT = [("nhwc-bf16", "gfx1100"), ("nhwc-bf16", "gfx942")]
PERSISTENT += [(layer, target) for layer in ("nhwc-c64", "nhwc-bwd") for target in (*RDNA, "gfx950") if THOROUGH]


@cache
def persistent_code(layer, target, pipeline):
    """The counts and the flow of conv_igemm's shortlisted config with that pipeline."""
    device = amd_device(target)
    step = first_choice(layer, device, "conv_igemm", having={"pipeline": pipeline}).main_step
    code = build(step.program, device)
    counts = count(step, code, device.target)
    assert (counts.scratch_bytes, counts.spilled_registers) == (0, 0)
    assert counts.is_matrix_loop and counts.waves_per_simd >= 2
    assert counts.anywhere("s_waitcnt_vscnt|s_wait_storecnt") == 0, "a barrier waits for the last tile's stores"
    return counts, flow(instructions(disassemble(code, step.kernel)))


def accesses_in(part):
    """L for a load, S for a store, B for a barrier and w for a wait for loads."""
    marks = {Category.LOAD: "L", Category.STORE: "S", Category.BARRIER: "B"}
    return "".join("w" if re.search("vmcnt|loadcnt", each.text) else marks.get(each.category, "") for each in part)


@pytest.mark.parametrize(("layer", "target"), PERSISTENT)
def test_a_persistent_block_stores_while_the_next_tile_loads(layer, target):
    counts, parts = persistent_code(layer, target, Pipeline.ALL_WAVES_LOAD)
    assert_loads_are_hidden(counts)
    assert re.search("BL+S+$", accesses_in(parts.whole))


@pytest.mark.parametrize(("layer", "target"), PERSISTENT)
def test_loading_waves_leave_the_others_only_reads_and_products(layer, target):
    counts, parts = persistent_code(layer, target, Pipeline.LOADING_WAVES)
    assert counts.categories[Category.LOAD] == counts.categories[Category.LDS_WRITE] == 0
    assert counts.categories[Category.OTHER_VECTOR] <= counts.categories[Category.MATRIX]
    assert counts.bank_factor <= 1.1
    assert target in RDNA or counts.early_lds_waits == 0
    assert re.fullmatch("L+B+w+", accesses_in(parts.loading_loop)), "a stage is on its way during the barrier"


@pytest.mark.parametrize(("target", "size"), [("gfx942", 4), *([("gfx90a", 4), ("gfx950", 16)] if THOROUGH else [])])
def test_direct_loads_skip_the_registers_and_leave_only_whole_stages_in_flight(target, size):
    loop = persistent_code("nhwc-bf16", target, Pipeline.DIRECT_LOADS)[1].loading_loop
    loads = [each for each in loop if each.category is Category.LOAD]
    assert {("lds" in each.flags, each.piece_bytes) for each in loads} == {(True, size)}
    assert Category.LDS_WRITE not in {each.category for each in loop}
    assert re.fullmatch("wBL+", accesses_in(loop))
    assert re.findall(r"vmcnt\((\d+)", " ".join(each.text for each in loop)) in (["0"], [str(len(loads))])


@thorough
@pytest.mark.parametrize("layer", ["nhwc-c64", "nhwc-wrw", "nchw-c128", "video", "image-up", "grouped"])
@pytest.mark.parametrize("target", ["gfx942", "gfx950", *RDNA])
def test_no_persistent_config_that_a_find_tries_spills(target, layer):
    device, bare = amd_device(target), parse_problem(LAYERS[layer])
    fused = [replace(bare, residual=True, bias=True, activation="silu")] if bare.direction == "forward" else []
    listed = [each for problem in (bare, *fused) for each in shortlist(problem, device, FindOptions())[0]]
    persistent = [each for each in listed if each.config.get("pipeline")]
    assert persistent
    for each in persistent:
        for program in each.plan.programs(device).values():
            assert not any(it.scratch_bytes for it in read_resources(build(program, device)).values()), each.config


@pytest.mark.parametrize(("target", "most"), [("gfx942", 1), ("gfx1100", 2), ("gfx1201", 2.75)])
def test_a_weight_gradient_does_little_on_the_vector_unit_but_transpose(target, most):
    counts = counts_of("nhwc-wrw", target)
    assert counts.categories[Category.OTHER_VECTOR] <= 2.1 * counts.names["v_perm_b32"]
    assert counts.categories[Category.OTHER_VECTOR] <= most * counts.categories[Category.MATRIX]


def test_gfx950_transposes_a_weight_gradient_as_it_reads_lds():
    counts = counts_of("nhwc-wrw", "gfx950")
    assert counts.names["v_perm_b32"] == 0 < counts.names["ds_read_b64_tr_b16"]
    assert counts.access_bytes[Category.LDS_WRITE].keys() == {16}


@pytest.mark.parametrize("target", ["gfx942", "gfx1100", "gfx1201"])
def test_a_weight_gradient_in_nchw_loads_whole_words_once_for_a_row_of_taps(target):
    counts = counts_of("nchw-wrw", target, solver="conv_igemm")
    assert_loads_are_hidden(counts)
    assert counts.access_bytes[Category.LOAD].keys() == {4, 16}
    assert counts.access_bytes[Category.LDS_WRITE].keys() == {16}
    assert counts.categories[Category.LOAD] <= counts.categories[Category.MATRIX] / 3
    assert counts.bank_factor <= 1.1


@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
def test_a_tap_is_checked_against_a_mask_that_each_row_made_once(target):
    counts = counts_of("nhwc-bf16", target, solver="conv_igemm")
    assert counts.categories[Category.OTHER_VECTOR] <= 3 * counts.categories[Category.LOAD]


@pytest.mark.parametrize("target", ["gfx950", "gfx1100"])
def test_no_weight_gradient_that_a_find_tries_spills(target):
    device, problem = amd_device(target), parse_problem(LAYERS["nhwc-wrw"])
    for config in ConvIgemm().shortlist(problem, device):
        step = ConvIgemm().plan(problem, device, config).steps[0]
        assert read_resources(build(step.program, device))[step.kernel].scratch_bytes == 0, config


@pytest.mark.parametrize("layer", ["nhwc-c256", "nchw-c128"])
@pytest.mark.parametrize("target", ["gfx942", "gfx1201"])
def test_a_dynamic_loop_finds_its_tap_on_the_scalar_unit(target, layer):
    counts = counts_of(layer, target, solver="conv_igemm_dynamic")
    assert_loads_are_hidden(counts)
    assert counts.categories[Category.OTHER_VECTOR] <= 2 * counts.categories[Category.MATRIX]
    assert counts.names["v_readfirstlane_b32"] == 0


@pytest.mark.parametrize("layer", ["nchw-c128", "image-up"])
@pytest.mark.parametrize("solver", ["conv_igemm", "conv_igemm_dynamic"])
@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_a_find_tries_implicit_gemm_with_an_nchw_image_loaded_in_whole_runs(target, solver, layer):
    device = amd_device(target)
    step = first_choice(layer, device, solver, having={"repack": 2}).main_step
    counts = count(step, build(step.program, device), device.target)
    assert counts.scratch_bytes == 0
    assert_loads_are_hidden(counts)
    assert counts.access_bytes[Category.LOAD].keys() == {16}


@pytest.mark.parametrize(("layer", "target"), [("nhwc-c256", "gfx1201"), ("nchw-c128", "gfx942")])
def test_load_steps_and_statistics_leave_the_loads_hidden(layer, target):
    problem = replace(
        parse_problem(LAYERS[layer]), loads=(InferenceBatchnorm(), Activate("relu")), stores=(Statistics(),)
    )
    counts = counts_of(problem.network_config, target, solver="conv_patch" if "nchw" in layer else "conv_igemm")
    assert_loads_are_hidden(counts)
    assert 2 not in counts.access_bytes[Category.LOAD]


@pytest.mark.parametrize("target", ["gfx1100", "gfx1201 clang"])
def test_rdna_issues_fp32_multiply_adds_in_pairs(target):
    counts = counts_of("fp32", target)
    assert counts.names["v_dual_fmac_f32"] >= 0.9 * counts.categories[Category.MULTIPLY_ADD] > 0


@pytest.mark.parametrize("layer", ["nhwc-c64", "nhwc-wrw"])
def test_rdna_2_multiplies_fp16_in_pairs(layer):
    counts = counts_of(layer, "gfx1030")
    assert counts.categories[Category.MULTIPLY_ADD] == counts.names["v_dot2c_f32_f16"] > 0
    assert counts.categories[Category.OTHER_VECTOR] <= counts.categories[Category.MULTIPLY_ADD] / 3
    assert counts.early_waits == 0
    assert counts.bank_factor <= 1.15


def test_a_long_loop_on_the_vector_unit_stays_in_its_kernel():
    counts = counts_of("nhwc-bf16", "gfx1030", solver="conv_igemm")
    assert counts.is_loop and counts.anywhere("s_swappc") == 0


@pytest.mark.parametrize("target", MORE_AMD_ARCHS)
def test_the_other_targets_use_their_matrix_cores(target):
    assert_loads_are_hidden(counts_of(DIRECTIONS[MORE_AMD_ARCHS.index(target) % len(DIRECTIONS)], target))


@pytest.mark.parametrize("layer", [*DIRECTIONS, "nchw-c128"])
def test_gfx950_multiplies_at_its_full_rate_and_rounds_in_hardware(layer):
    counts = counts_of(layer, "gfx950")
    assert counts.anywhere("v_mfma") == counts.anywhere("v_mfma_f32_16x16x32") > 0
    assert counts.anywhere("v_cmp_[ou]_f32") == 0


@pytest.mark.parametrize("target", CDNA)
def test_fp32_is_multiplied_exactly_on_the_matrix_cores(target):
    counts = counts_of("fp32", target)
    assert counts.anywhere("v_mfma") == counts.anywhere(r"v_mfma_f32_16x16x4_?f32") > 0
    assert counts.categories[Category.OTHER_VECTOR] <= 2 * counts.categories[Category.MATRIX]


@pytest.mark.parametrize("layer", ["nhwc-bwd", "nhwc-wrw"])
def test_gfx90a_multiplies_fp16_gradients_with_no_instruction_that_flushes_them(layer):
    counts = counts_of(layer, "gfx90a")
    assert counts.anywhere("v_mfma|v_dot") == counts.anywhere(r"v_mfma_f32_16x16x4_?f32") > 0


def test_small_groups_load_the_next_tile_while_they_multiply():
    assert_loads_are_hidden(counts_of("grouped", "gfx942"))


@pytest.mark.parametrize("layer", ["nchw-c64", "image-up"])
def test_a_large_tile_with_a_residual_keeps_its_sums_in_registers(layer):
    device = amd_device("gfx942")
    problem = replace(parse_problem(LAYERS[layer]), residual=True, scale=True, bias=True, activation="silu")
    step = ConvPatch().plan(problem, device, ConvPatch().shortlist(problem, device)[0]).steps[-1]
    assert count(step, build(step.program, device), device.target).scratch_bytes == 0


def test_no_depthwise_tile_that_a_find_tries_spills_on_rdna():
    stores = (Activate("silu"), Statistics("image", variance=False))
    device, problem = amd_device("gfx1100"), replace(parse_problem(LAYERS["dw3-nhwc"]), stores=stores)
    for config in ConvDirect().shortlist(problem, device):
        step = ConvDirect().plan(problem, device, config).steps[0]
        assert read_resources(build(step.program, device))[step.kernel].scratch_bytes == 0, config


def test_a_depthwise_tile_loads_its_residual_in_one_trip():
    problem = replace(parse_problem(LAYERS["dw3-nhwc"]), residual=True)
    assert counts_of(problem.network_config, "gfx1201").early_waits <= 3


@pytest.mark.parametrize("layer", ["dw3-nhwc", "dw7-bf16"])
def test_depthwise_makes_one_trip_to_memory_with_many_waves_and_packed_products(layer):
    counts = counts_of(layer, "gfx942")
    assert counts.early_waits == 1
    assert counts.waves_per_simd >= 4
    assert counts.bank_factor <= 1.25
    packed = counts.names["v_pk_fma_f32"]
    assert 2 * packed >= 0.9 * (counts.categories[Category.MULTIPLY_ADD] + packed) > 0


@pytest.mark.parametrize("layer", ["bn-nchw", "bn-nhwc", "gn-nchw"])
def test_a_norm_stores_a_batch_without_waiting_and_never_empties_l2(layer):
    counts = counts_of(layer, "gfx942", last_launch=True)
    assert counts.access_bytes[Category.STORE][16] >= 4
    assert counts.serial_stores == 0
    assert counts.anywhere("buffer_wbl2") == 0


def test_a_reduction_shuffles_mostly_within_the_vector_unit():
    counts = counts_of("reduce", "gfx942")
    assert counts.anywhere("ds_bpermute") <= 2 <= counts.anywhere("_dpp$")


def test_the_counts_show_the_faults_of_a_careless_loop(tmp_path):
    (tmp_path / "careless.hip").write_text(
        """
        #include "platform/matrix.h"
        HF_KERNEL(careless, 256, const hf::Quad* x, hf::Quad* y, int stages) {
            hf::matrix::Registers* tile = hf::lds<hf::matrix::Registers>();
            float sums[4] = {};
            HF_NO_UNROLL for (int stage = 0; stage < stages; ++stage) {
                tile[threadIdx.x] = hf::bit_cast<hf::matrix::Registers>(x[stage * 256 + threadIdx.x]);
                __syncthreads();
                const auto fragment = hf::load<4>(hf::lds<hf::u32>() + hf::lane() % 32 * 32);
                hf::matrix::instruction<hf::f16>(sums, fragment, fragment);
                __syncthreads();
            }
            y[threadIdx.x] = hf::bit_cast<hf::Quad>(sums);
            __threadfence();
            y[threadIdx.x + 256] = x[threadIdx.x];
        }""".replace("\n        #", "\n#")
    )
    device, program = amd_device("gfx942"), Program(tmp_path / "careless.hip", BuildParams())
    counts = count(Step(program, "careless", (1,), 256, [], 40_000), build(program, device), device.target)
    assert counts.is_matrix_loop
    assert (counts.early_waits, counts.cover, counts.waves_per_simd, counts.serial_stores) == (1, 0, 1, 1)
    assert counts.bank_factor == (8 + 1) / 2  # each read meets one bank eight times, and the write none twice
    assert counts.anywhere("buffer_wbl2") == 1
