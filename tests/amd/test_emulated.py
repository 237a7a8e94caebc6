"""AMD's machine code gives right results in an instruction emulator. docs/amd.md says how to supply one."""

from dataclasses import replace

import numpy as np
import pytest

from amdcode.building import MissingToolError
from amdcode.emulator.cases import EmulatedCase, cases_of, emulate
from amdcode.emulator.comparison import load
from amdcode.emulator.runtime import EmulatedRuntime
from amdcode.emulator.translator import tinygrad_folder
from hipfind.kernels.device import AMD_ARCHS, Matrix
from hipfind.solvers.find.device_kernels import DeviceKernels
from hipfind.solvers.find.device_tensors import DeviceTensors
from hipfind.solvers.find.messages import VERIFY_PROGRAM
from hipfind.solvers.find.verification import Verifier
from hipfind.solvers.operations import OPERATIONS
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.steps import Statistics
from support.rocm import AMD_SOLVERS, NHWC, amd_device, build

try:
    tinygrad_folder()
except MissingToolError as error:  # CI has no checkout either, so this skips even where tools are required
    pytest.skip(str(error), allow_module_level=True)

BY_ID = {solver.id: solver for solver in AMD_SOLVERS}
DEPTHWISE = "conv-forward-x:2x8x5x6:NHWC:bf16-w:8x1x3x3:bf16-pads:1x1-strides:1x1-dilations:1x1-groups:8"
GRADIENT = DEPTHWISE.replace("forward", "backward_data")
LOADS, POOLING = "batchnorm,relu,gate,pad.before=1x0.after=0x0", "max_pool.window=2x2.strides=2x2.pads=0x0"


@pytest.mark.parametrize("solver", BY_ID)
@pytest.mark.parametrize("arch", AMD_ARCHS)
def test_the_default_config_is_right_on_every_example(arch, solver, record_property):
    device = amd_device(arch)
    results = list(emulate(cases_of(BY_ID[solver], device), device))
    record_property("cases", len(results))
    assert results
    assert [
        f"{result.outcome}: {case.problem.network_config} with {case.config}: {result.message}"
        for case, result in results
        if result.outcome != "right"
    ] == []


@pytest.mark.parametrize(
    ("solver", "spelling"),
    [
        ("conv_patch", f"convfp16 -n 1 -c 16 -H 5 -W 6 -k 16 -y 3 -x 3 -p 1 -q 1 -g 4 {NHWC} -F 3"),
        ("conv_igemm", f"convfp16 -n 1 -c 8 -H 5 -W 6 -k 16 -y 2 -x 2 {NHWC} -F 6"),
        ("conv_winograd", "conv -n 1 -c 16 -H 4 -W 6 -k 16 -y 3 -x 3 -p 1 -q 1 -F 5"),
        ("conv_direct_weights", "convfp16 -n 2 -c 4 -H 11 -W 13 -k 4 -y 3 -x 3 -g 4 -F 4"),
        ("conv_direct", f"{DEPTHWISE}-y:2x8x5x6:NHWC:bf16-stores:batchnorm,silu,factor,residual,statistics"),
        ("conv_direct_then_epilogue", f"{DEPTHWISE}-y:2x8x6x6:NHWC:bf16-loads:{LOADS}-stores:statistics.per=image"),
        ("conv_direct_then_epilogue", f"{DEPTHWISE}-y:2x4x5x6:NHWC:bf16-stores:glu.activation=gelu"),
        ("conv_direct_then_epilogue", f"{GRADIENT}-y:2x8x5x6:NHWC:bf16-stores:residual,mask,norm_sums.relu=1"),
        ("conv_direct_then_epilogue", f"{DEPTHWISE}-y:2x8x2x3:NHWC:bf16-stores:{POOLING}"),
        (
            "batchnorm_direct_static",
            '{"operation": "batchnorm", "direction": "backward", "saved": true, "activation": "relu",'
            ' "x": {"lengths": [2, 8, 3, 4], "dtype": "fp16"}}',
        ),
        (
            "layernorm_direct_static",
            '{"operation": "layernorm", "direction": "backward", "activation": "relu",'
            ' "x": {"lengths": [9, 24], "dtype": "fp16"}}',
        ),
    ],
)
@pytest.mark.parametrize("arch", AMD_ARCHS)
def test_infinities_outliers_and_tiny_gradients_give_right_results(arch, solver, spelling):
    device = amd_device(arch)
    results = [result for _, result in emulate(cases_of(BY_ID[solver], device, [spelling]), device, hard=True)]
    assert results
    assert [result.message for result in results if result.outcome != "right"] == []


@pytest.mark.parametrize(
    ("arch", "solver", "pipeline"),
    [(arch, solver, each) for arch in AMD_ARCHS for solver in ("conv_igemm", "conv_patch") for each in (1, 2)]
    + [(arch, "conv_igemm", 3) for arch in AMD_ARCHS if arch.startswith("gfx9")],
)
def test_a_persistent_block_is_right_on_all_its_tiles(arch, solver, pipeline):
    device = replace(amd_device(arch), compute_units=1)
    spelling = f"convfp16 -n 2 -c 32 -H 18 -W 20 -k 64 -y 2 -x 2 -p 1 -q 0 {NHWC} -F 3"
    cases = cases_of(BY_ID[solver], device, [spelling], 0, 1, {"pipeline": pipeline, "tile_m": 64})
    assert [(result.outcome, result.message) for _, result in emulate(cases, device)] == [("right", "")] * 2


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("arch", AMD_ARCHS)
def test_conv_direct_is_right_on_all_tiles_of_a_thread_and_all_boxes_of_a_block(arch, stages):
    device = replace(amd_device(arch), compute_units=1)
    problem = parse_problem(f"convbfp16 -n 3 -c 16 -H 15 -W 14 -k 16 -y 3 -x 3 -p 1 -q 1 -g 16 {NHWC} -F 1")
    problem = replace(problem, stores=(Statistics(),))
    config = {"rows": 1, "columns": 1, "channels": 2, "threads": 64, "run_bytes": 32, "staged": 0}
    config |= {"walk": 2, "stages": stages}
    case = EmulatedCase(problem, "conv_direct", config, BY_ID["conv_direct"].plan(problem, device, config))
    assert [(result.outcome, result.message) for _, result in emulate([case], device)] == [("right", "")]


@pytest.mark.parametrize("pipeline", [1, 2])
def test_a_gradient_is_right_with_16_bit_values_beyond_register_128(pipeline):
    device = replace(amd_device("gfx90a"), compute_units=2)
    config = {"tile_m": 192, "tile_n": 32, "granules": 1, "strip": 16, "merge": 16, "stages": 2, "pipeline": pipeline}
    config |= {"waves": 4, "waves_n": 1, "walk": 0}
    problem = parse_problem("convfp16 -n 1 -c 32 -H 5 -W 7 -k 32 -y 3 -x 3 -p 1 -q 1 -u 2 -F 2")
    case = EmulatedCase(problem, "conv_patch", config, BY_ID["conv_patch"].plan(problem, device, config))
    assert [(result.outcome, result.message) for _, result in emulate([case], device)] == [("right", "")]


@pytest.mark.parametrize("solver", ["conv_igemm", "conv_igemm_dynamic"])
def test_the_packed_dot_products_of_rdna_2_are_right(solver):
    """The emulator cannot decode gfx1030's code, so the same source is built for gfx1100 without its matrix cores."""
    device = amd_device("gfx1100")
    device = replace(device, target=replace(device.target, matrix=Matrix.NONE))
    spellings = [f"convfp16 -n 2 -c 32 -H 5 -W 6 -k 24 -y 3 -x 2 -p 1 -q 0 {layout} -F 7" for layout in (NHWC, "")]
    results = [result for _, result in emulate(cases_of(BY_ID[solver], device, spellings), device, hard=True)]
    assert [(result.outcome, result.message) for result in results] == [("right", "")] * 6
    assert all(any("dot2" in name for name in result.executed) for result in results)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("y[i] = b[first + i]", "y[i] = b[i]", "are wrong"),
        ("outside_buffer = 0x80000000", "outside_buffer = 0x70000000", "goes outside the tensors"),
    ],
)
def test_a_fault_in_amds_own_headers_is_caught(tmp_path, right, wrong, message):
    device = amd_device("gfx942")
    spelling = f"convfp16 -n 1 -c 32 -H 5 -W 6 -k 16 -y 3 -x 3 -p 1 -q 1 {NHWC} -F 1"
    (case,) = cases_of(BY_ID["conv_igemm"], device, [spelling])
    steps = []
    for step in case.plan.steps:
        program = step.program
        body = program.source(device.target).partition(program.params.defines)[2]
        (tmp_path / program.file.name).write_text(body.replace(right, wrong))
        steps.append(replace(step, program=replace(program, file=tmp_path / program.file.name)))
    sound, faulty = (
        result for _, result in emulate([case, case._replace(plan=replace(case.plan, steps=steps))], device)
    )
    assert (sound.outcome, faulty.outcome) == ("right", "wrong")
    assert message in faulty.message


@pytest.mark.parametrize("spelling", ["reducebfp16 -D 9,37 -R 1 -O 3 -I 1", "reducefp64 -D 9,37 -R 1 -O 0"])
@pytest.mark.parametrize("arch", AMD_ARCHS)
def test_the_kernels_that_verify_pass_a_right_run_and_name_each_kind_of_damage(arch, spelling):
    device = amd_device(arch)
    (case,) = cases_of(BY_ID["reduce_threadwise_dynamic"], device, [spelling])
    runtime, problem = EmulatedRuntime(device), case.problem
    tensors = DeviceTensors(DeviceKernels(runtime, build(VERIFY_PROGRAM, device)), problem)
    tensors.open()
    verifier = Verifier(tensors, OPERATIONS["reduce"].reference(problem), problem.scalars, seed=0)
    tensors.fill_workspace(case.plan.workspace_bytes)
    tensors.load(verifier.plain.views)
    load(runtime, problem, case.plan)(tensors.addresses, tensors.workspace)
    assert verifier.judge().wrong is None

    def verdict_with_a_changed_byte(name, offset):
        byte = runtime.memory.view(tensors.addresses[name] + offset, 1)
        byte ^= np.uint8(0x20)
        wrong = verifier.judge().wrong
        byte ^= np.uint8(0x20)
        return wrong

    size = problem.operands["y"].tensor.dtype.size
    assert verdict_with_a_changed_byte("y", 3 * size - 1).startswith("y[2")
    assert verdict_with_a_changed_byte("y", -1).startswith("it wrote outside y")
    assert verdict_with_a_changed_byte("x", 0).startswith("it changed the input x")
