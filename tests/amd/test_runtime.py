"""The hip back end, through the real bindings, against a double of the HIP runtime library."""

import os
import subprocess
import sys
from pathlib import Path

from support.rocm import rocm_folder

HERE = Path(__file__).parent


def test_the_hip_back_end_on_the_double(tmp_path):
    """The library path is read when a process starts, so these tests need one of their own."""
    rocm, library = rocm_folder(), tmp_path / "lib/libamdhip64.so"
    library.parent.mkdir()
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "double.c", "-o", library], check=True)
    paths = {"LD_LIBRARY_PATH": f"{library.parent}:{rocm}/lib", "ROCM_PATH": tmp_path, "TEST_ROCM_PATH": rocm}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", HERE / "on_the_double.py"]
    done = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
