"""What someone who reads a bug report needs to know about the machine. It holds no host name, URL or token."""

from __future__ import annotations

import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from hipfind.kernels.backends import rocm
from hipfind.kernels.errors import DeviceError
from hipfind.kernels.redaction import without_secrets

_PACKAGES = ("hipfind", "torch", "hip-python", "rocm", "rocm-sdk-core", "cuda-bindings", "numpy")
_VARIABLE_STARTS = (
    "HIP_",
    "HSA_",
    "ROCM_",
    "ROCR_",
    "MIOPEN_",
    "PYTORCH_MIOPEN_",
    "PYTORCH_ROCM_",
    "CUDA_VISIBLE_DEVICES",
    "LD_",
    rocm.FOLDER_VARIABLE,
)
_SECRET_WORDS = ("TOKEN", "KEY", "SECRET", "PASS", "URL")
_COMPUTE_DEVICE = Path("/dev/kfd")


def machine_facts() -> dict[str, Any]:
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": versions,
        "variables": {
            name: without_secrets(value) if "://" in value else value
            for name, value in sorted(os.environ.items())
            if name.startswith(_VARIABLE_STARTS) and not any(word in name for word in _SECRET_WORDS)
        },
        "amd": _amd_facts(),
    }


def _amd_facts() -> dict[str, Any]:
    """A missing driver, a missing permission and the wrong copy of ROCm are what usually keeps a card from opening."""
    is_usable = os.access(_COMPUTE_DEVICE, os.R_OK | os.W_OK)
    facts: dict[str, Any] = {
        str(_COMPUTE_DEVICE): "usable" if is_usable else "not permitted" if _COMPUTE_DEVICE.exists() else "absent"
    }
    with suppress(OSError):
        facts["amdgpu"] = Path("/sys/module/amdgpu/version").read_text().strip()
    try:
        facts["hip_runtime"] = str(rocm.library_path() or "the one that hip-python finds")
    except DeviceError as error:
        facts["hip_runtime"] = str(error)
    return facts
