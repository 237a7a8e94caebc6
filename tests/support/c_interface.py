"""The functions of hipfind.h that only C programs call, for tests to call through ctypes."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p

import numpy as np

from hipfind.kernels.runtime import LauncherStatus, last_error, library_path
from support.launcher import aligned

C = ctypes.CDLL(str(library_path()))
for _name in ("bundle_key", "network_config", "solver"):
    getattr(C, f"hipfind_{_name}").restype = c_char_p


class Refusal(Exception):
    """Its text is the status's name and then the message."""


class Terms(ctypes.Structure):
    _fields_ = (
        ("limits_workspace", c_int),
        ("workspace_limit_bytes", c_size_t),
        ("alignment_bytes", c_size_t),
        ("deterministic", c_int),
        ("constant_weights", c_int),
    )


class Form(ctypes.Structure):
    _fields_ = (
        *((name, c_char_p) for name in ("name", "dtype", "access")),
        *((name, c_size_t) for name in ("alignment_bytes", "span_bytes")),
        *((name, c_int) for name in ("is_prepared_from", "rank")),
        *((name, c_int64 * 16) for name in ("lengths", "strides")),
    )


class Fetched(ctypes.Structure):
    _fields_ = (("bytes", c_char_p), ("size", c_size_t), ("digest", c_char_p))


def call(name, *args):
    if status := getattr(C, f"hipfind_{name}")(*args):
        raise Refusal(f"{LauncherStatus(status).name}: {last_error()}")


def make(name, *args):
    """For the functions whose last argument receives an object."""
    call(name, *args, byref(made := c_void_p()))
    return made


def sized(sizes):
    return ((c_int64 * len(sizes))(*sizes), c_size_t(len(sizes))) if sizes else (None, c_size_t(0))


def open_saved(path, device="cpu"):
    return make("invoker_open", bytes(path), device.encode())


def open_bundle(path, device="cpu"):
    return make("bundle_open", bytes(path), device.encode())


def find(bundle, network_config, **terms):
    return make("bundle_find", bundle, network_config.encode(), byref(Terms(**terms)) if terms else None)


def find_family(bundle, family, sizes, **terms):
    return make("bundle_find_family", bundle, family.encode(), *sized(sizes), byref(Terms(**terms)))


def from_answer(answer, codes, digest=None, device="cpu"):
    @ctypes.CFUNCTYPE(c_int, c_char_p, ctypes.POINTER(Fetched), c_void_p)
    def fetch(code_id, fetched, _):
        if code := codes.get(code_id.decode()):
            fetched[0] = Fetched(code, len(code), digest)
        return not code

    return make("invoker_from_answer", answer, c_size_t(len(answer)), fetch, None, device.encode())


def run(invoker, sizes=(), **inputs):
    """Launches on new tensors of fp32 in the forms that the invoker names, and returns y."""
    arrays, workspace_bytes = {}, c_size_t()
    for index in range(C.hipfind_tensor_count(invoker)):
        call("tensor", invoker, c_size_t(index), *sized(sizes), byref(form := Form()))
        memory, strides = aligned(np.zeros(form.span_bytes // 4)), [4 * each for each in form.strides[: form.rank]]
        arrays[form.name.decode()] = np.ndarray(form.lengths[: form.rank], np.float32, memory, strides=strides)
    for name, values in inputs.items():
        arrays[name][...] = values
    call("workspace_bytes", invoker, *sized(sizes), byref(workspace_bytes))
    workspace = aligned(np.zeros(workspace_bytes.value // 4 + 1))
    tensors = (c_void_p * len(arrays))(*(each.ctypes.data for each in arrays.values()))
    call("launch", invoker, *sized(sizes), tensors, None, c_void_p(workspace.ctypes.data), None, None)
    return arrays["y"]
