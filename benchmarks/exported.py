"""Times a model that `hipfind.torch.export` has packaged, beside stock AOTInductor's package of the same program.

    python benchmarks/exported.py                   # ResNet-50 at batch 64 and at batch 1
    python benchmarks/exported.py timm:regnety_016  # any model that models.py takes

The models are in bf16 and channels last, and are timed by the wall clock with no graph. A result matches if its error
against fp32 is at most twice that of eager PyTorch in the same type, plus 1%. A small network with an open batch and
image is also checked at other sizes. The packages are built side by side. The exit status is 1 if one fails, differs
or holds none of hipfind's kernels.
"""

from __future__ import annotations

import argparse
import faulthandler
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

_OPEN_SIZES = "open-sizes"
_ROUNDS, _LOG_LINES = 5, 60


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", default=["resnet50", "resnet50-batch1"])
    add("--folder", type=Path, help="keeps the packages, the logs and the perf db (default: a temporary one)")
    add("--build-s", type=float, default=600, help="give up what is not built after this long, and show where it was")
    add("--build", help=argparse.SUPPRESS)
    return parser.parse_args()


def package_path(folder: Path, job: str) -> Path:
    return folder / (re.sub(r"\W", "-", job) + ".pt2")


def build(job: str, folder: Path) -> bool:
    """In a process of its own, whose output is the job's log. Returns whether the package is right."""
    import torch

    import hipfind.torch
    from harness.model_runs import Model

    path, began_s = str(package_path(folder, job)), time.monotonic()
    kind, _, name = job.partition(" ")

    def packaged(module: Any, x: Any, sizes: Any = None) -> Any:
        with torch.no_grad():
            program = torch.export.export(module, (x,), dynamic_shapes=sizes)
            print(f"* traced after {time.monotonic() - began_s:.0f} s")
            if kind == "stock":
                torch._inductor.aoti_compile_and_package(program, package_path=path)
            else:
                hipfind.torch.export(program, path)
                print(report := hipfind.torch.report())
                print(f"* waited {report.tuning_s:.0f} s for finds")
        print(f"* packaged after {time.monotonic() - began_s:.0f} s, in {Path(path).stat().st_size / 1e6:.0f} MB")
        return torch._inductor.aoti_load_package(path)

    if job == _OPEN_SIZES:
        return _is_right_at_other_sizes(packaged)
    model = Model(name)
    error, eager_error = model.error(model.work(True, packaged)), model.error(model.work(True))
    print(f"* error {error:.4f}, and eager PyTorch's {eager_error:.4f}")
    return bool(error <= 2 * eager_error + 0.01)


def _is_right_at_other_sizes(packaged: Any) -> bool:
    """The last size shrinks the image to 1 pixel, which no family takes."""
    import torch
    from torch import nn

    from harness import networks
    from harness.model_runs import DEVICE

    def image(batch: int, height: int, width: int) -> Any:
        return torch.randn(batch, 3, height, width, device=DEVICE).bfloat16().to(memory_format=torch.channels_last)

    torch.manual_seed(0)
    stem = nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()
    module = nn.Sequential(*stem, networks.NormBlock(32, 32), nn.Conv2d(32, 64, 1)).eval()
    module = module.to(DEVICE, torch.bfloat16, memory_format=torch.channels_last)
    side = 128 if DEVICE == "cuda" else 16
    package = packaged(module, image(8, side, side), (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),))
    errors, module = [], module.float()
    for sizes in ((8, side, side), (5, side + 7, side - 3), (1, side, 2 * side), (3, 2, 9)):
        with torch.no_grad():
            expected = module((x := image(*sizes)).float())
        errors.append(float((package(x).float() - expected).norm() / expected.norm()))
        print(f"* error {errors[-1]:.4f} at {sizes}")
    return all(error < 0.02 for error in errors)


def toolkit_variables(folder: Path) -> dict[str, str]:
    """AOTInductor needs CUDA's headers and a libcuda.so to link to. Where the machine lacks them, these stand in."""
    try:
        import triton
        from triton.backends.nvidia.driver import libcuda_dirs

        driver = Path(libcuda_dirs()[0], "libcuda.so.1")
    except (ImportError, AssertionError):  # it is not an NVIDIA machine
        return {}
    packages, link = Path(triton.__file__).parents[1], folder / "libcuda.so"
    link.unlink(missing_ok=True)
    link.symlink_to(driver)
    headers = [*packages.glob("nvidia/cu1*/include"), packages / "triton/backends/nvidia/include"]
    variables = {"CPATH": os.pathsep.join(map(str, headers)), "LIBRARY_PATH": str(folder)}
    return {name: os.pathsep.join(filter(None, (os.environ.get(name), path))) for name, path in variables.items()}


def build_all(jobs: list[str], folder: Path, limit_s: float) -> list[str]:
    """Prints what each job's log says, and returns the jobs that succeeded."""
    defaults = {"HIPFIND_DB": str(folder / "perf.db"), "TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    variables = (
        defaults | dict(os.environ) | toolkit_variables(folder) | {"HIPFIND_TRACE": "1", "PYTHONUNBUFFERED": "1"}
    )
    processes, succeeded = {}, []
    for job in jobs:
        command = [sys.executable, __file__, "--build", job, "--folder", str(folder), "--build-s", str(limit_s)]
        with package_path(folder, job).with_suffix(".log").open("w") as log:
            processes[job] = subprocess.Popen(command, stdout=log, stderr=log, env=variables)
    for job, process in processes.items():
        status = process.wait()
        lines = package_path(folder, job).with_suffix(".log").read_text(errors="replace").splitlines()
        ran = Counter(line.partition(" ran ")[2] for line in lines if line.startswith("hipfind: layer"))
        is_good = status == 0 and (job.startswith("stock") or any(what != "PyTorch" for what in ran))
        print(f"{job}: {'right' if is_good else f'FAILED, with the exit status {status}'}")
        for line in [line for line in lines if line.startswith("* ") or "Warning: hipfind" in line]:
            print(f"  {line.removeprefix('* ')}")
        for what, count in ran.most_common():
            print(f"  {count} calls ran {what}")
        if not is_good:
            print(*(line[:300] for line in lines[-_LOG_LINES:]), sep="\n")
        else:
            succeeded.append(job)
        sys.stdout.flush()
    return succeeded


def compare(name: str, jobs: list[str], folder: Path) -> dict[str, Any]:
    """Prints the times, and returns what each job runs."""
    import torch

    from harness import zoo
    from harness.model_runs import DEVICE, wall_us

    lengths = zoo.case_named(name).lengths
    layout = torch.channels_last if len(lengths) == 4 else torch.channels_last_3d
    x = torch.randn(lengths, device=DEVICE).bfloat16().contiguous(memory_format=layout)
    works = {job: partial(torch._inductor.aoti_load_package(str(package_path(folder, job))), x) for job in jobs}
    for work in [*works.values()] * 3:
        work()
    rounds = [[wall_us(work) for work in works.values()] for _ in range(_ROUNDS)]
    times_us = dict(zip(works, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    for job, time_us in times_us.items():
        print(f"{job}: {time_us:.0f} us", flush=True)
    if len(times_us) == 2:
        print(f"{name}: {times_us[f'stock {name}'] / times_us[f'hipfind {name}']:.2f}x stock AOTInductor", flush=True)
    return works


def show_kernels(job: str, work: Any) -> None:
    """With the GPU's own time, a slow row shows whether the host or a kernel was slow."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    kernels = [each for each in profile.key_averages() if each.device_type.name == "CUDA"]
    total_us = sum(each.device_time_total for each in kernels)
    print(f"{job}: {sum(each.count for each in kernels)} kernels in {total_us:.0f} us")
    for each in sorted(kernels, key=lambda each: -each.device_time_total)[:6]:
        print(f"  {each.device_time_total:6.0f} us in {each.count:3} of {each.key[:70]}")


def main() -> bool:
    options = read_options()
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # finding the cpu's vector instructions takes many seconds
    if options.build:
        faulthandler.enable()
        faulthandler.dump_traceback_later(options.build_s, exit=True)
        return build(options.build, options.folder)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := (options.folder or Path(temporary)).absolute()).mkdir(parents=True, exist_ok=True)
        jobs = {name: [f"hipfind {name}", f"stock {name}"] for name in options.models}
        all_jobs = [*(job for pair in jobs.values() for job in pair), _OPEN_SIZES]
        built = build_all(all_jobs, folder, options.build_s)
        works = {}
        for name, pair in jobs.items():
            works |= compare(name, [job for job in pair if job in built], folder)
        import torch

        if torch.cuda.is_available():  # last, since the profiler slows every later launch
            print(f"on {torch.cuda.get_device_name()} with PyTorch {torch.__version__}")
            for job, work in works.items():
                show_kernels(job, work)
    return built == all_jobs


if __name__ == "__main__":
    sys.exit(not main())
