"""A perf db for the dashboard's tests. Its GPU and all that GPU's times are made up."""

import random
from dataclasses import replace

from hipfind.kernels.device import Device, amd_target
from hipfind.perfdb.results.history import FinishedSearch
from hipfind.solvers.find.trial import Outcome, Trial
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.registry import solver_for, solvers_for
from support.made_up import with_code

GPU = Device(amd_target("gfx942"), 304, "Made Up", 2**36, 2**22, "driver 1", "compiler 1")
TUNED = "convfp16 -n 8 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1"
STALE = "conv -n 8 -c 32 -H 28 -W 28 -k 64 -y 3 -x 3 -F 1"
STREAMING = "bnorm -n 4 -c 16 -H 32 -W 32 -m 1 --forw 2"
MARKUP = "<img src=x onerror=alert(1)>"
COMPILE_LOG = f"error: expected ';'\n{MARKUP}"
FORMULA = '=HYPERLINK("x")'
RECORDS = 120


def key(batch, dtype="FP32", layout="NCHW"):
    return f"16-14-14-3x3-32-14-14-{batch}-1x1-1x1-1x1-0-{layout}-{dtype}-F"


def find_db(winners):
    """The text of a find-db, from each key's (solver, milliseconds). Every record also has a slow solver."""
    item = "{}:{},{},miopenConvolutionFwdAlgoDirect".format
    return "".join(f"{key}={item(*best, 4096)};{item('Slow', 900, 0)}\n" for key, best in winners.items())


def import_two_devices(http):
    """gfx90a has batch sizes 1 to 120, the odd ones in fp32, and a time of that many ms. gfx908 shares three."""
    keys = {batch: key(batch, "FP32" if batch % 2 else "FP16") for batch in range(1, RECORDS + 1)}
    names = {1: MARKUP, 2: FORMULA}
    files = {
        "gfx90a68.HIP.fdb.txt": {keys[batch]: (names.get(batch, "Gemm"), batch) for batch in keys},
        "gfx90878.HIP.fdb.txt": {keys[3]: ("Gemm", 3), keys[4]: ("Winograd", 2), keys[5]: ("Gemm", 40)},
    }
    for name, winners in files.items():
        http.post("/v1/import", params={"name": name}, content=find_db(winners)).raise_for_status()


def made_up_trial(problem, solver_id, config, time_us, **facts):
    solver = solver_for(problem, solver_id)
    stamp = {"solver": solver.id, "solver_version": solver.version, "source_hash": solver.source_hash(GPU)}
    timing = {"time_us": time_us, "spread_us": time_us / 20, "samples": 9, "max_error": 1e-4} if time_us else {}
    return Trial(**stamp | {"config": config, "outcome": Outcome.OK} | timing | facts)


def store_find(store, problem, trials, effort="find"):
    stamps = {(trial.solver, trial.solver_version, trial.source_hash) for trial in trials}
    store.add_trials(problem, GPU, [with_code(problem, GPU, trial) for trial in trials])
    store.finish(problem, GPU, [FinishedSearch(*stamp, GPU.compiler, effort, {}) for stamp in stamps])


def list_result(store, spelling, time_us=10.0):
    """Puts a problem into the lists, without the planning that a trial with code needs. That makes it outdated."""
    problem = parse_problem(spelling)
    trial = made_up_trial(problem, solvers_for(problem)[0].id, {}, time_us)
    store.add_trials(problem, GPU, [trial])
    stamp = trial.solver, trial.solver_version, trial.source_hash, GPU.compiler
    store.finish(problem, GPU, [FinishedSearch(*stamp, "find", {})])
    return problem


def store_gpu_results(store):
    """On TUNED, conv_igemm's time depends on `tile_k` alone, and conv_patch does not compile."""
    problem = parse_problem(TUNED)
    configs = random.Random(0).sample(list(solver_for(problem, "conv_igemm").configs(problem, GPU)), 40)
    least = min(config["tile_k"] for config in configs)
    trials = [made_up_trial(problem, "conv_naive", {}, 3000.0)]
    trials += [made_up_trial(problem, "conv_igemm", config, 100.0 * config["tile_k"] / least) for config in configs]
    broken = next(solver_for(problem, "conv_patch").configs(problem, GPU))
    trials.append(
        made_up_trial(problem, "conv_patch", broken, None, outcome=Outcome.COMPILE_ERROR, message=COMPILE_LOG)
    )
    store_find(store, problem, trials, "tune")

    problem = parse_problem(STALE)
    store_find(store, problem, [replace(made_up_trial(problem, "conv_naive", {}, 700.0), source_hash="older")])

    problem = parse_problem(STREAMING)
    config = next(solver_for(problem, "batchnorm_direct_static").configs(problem, GPU))
    store_find(store, problem, [made_up_trial(problem, "batchnorm_direct_static", config, 2.0)])
