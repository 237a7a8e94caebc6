"""A stand-in for ROCm's build of PyTorch, on the cpu. It follows a reading of that build's sources, and no run of it.

- `torch.version.hip` is set, and Inductor's layout pass is off.
- A convolution works channels last only under PYTORCH_MIOPEN_SUGGEST_NHWC=1. Otherwise it copies such tensors.
- A batchnorm with fp32 weights calls `miopen_batch_norm`, and then `miopen_batch_norm_backward`. It does so
  for channels last only under PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM=1.
- `torch.backends.cudnn.enabled` turns the batchnorm off, and the TF32 flag has its default, which MIOpen ignores.
"""

import os
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
from torch._inductor import config
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensorMode

from hipfind.torch import eager
from hipfind.torch.dispatch import hooks

aten = torch.ops.aten


@dataclass
class Miopen:
    """What the stand-in for MIOpen has done."""

    convolutions: int = 0
    batch_norms: int = 0
    layout_copies: int = 0


@contextmanager
def rocm_torch():
    """Enter it before `hipfind.torch.enable`, whose kernels then fall back on these."""
    _remove_hooks()
    miopen, library = Miopen(), torch.library.Library("aten", "IMPL")
    memory_format = torch._C._conv_determine_backend_memory_format

    def miopen_memory_format(x, w, backend):
        return memory_format(x, w, backend) if _is_on("NHWC") else torch.contiguous_format

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.version, "hip", "7.2.0"))
        stack.enter_context(mock.patch.object(torch._C, "_conv_determine_backend_memory_format", miopen_memory_format))
        stack.enter_context(config.patch(layout_optimization=False))
        stack.callback(torch._C._set_cudnn_allow_tf32, torch._C._get_cudnn_allow_tf32())
        torch._C._set_cudnn_allow_tf32(True)
        stack.callback(_forget_traces)
        stack.callback(library._destroy)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            _add_convolutions(library, miopen)
            _add_batch_norms(library, miopen)
        _forget_traces()
        yield miopen


def _remove_hooks():
    """Those of earlier tests would lie below the stand-in."""
    for name, key in [each for each in hooks._hooks if each[0].startswith("aten::")]:
        hooks._hooks.pop((name, key)).remove()
    eager._hooked.clear()


def _is_on(suffix):
    return os.environ.get(f"PYTORCH_MIOPEN_SUGGEST_{suffix}") == "1"


def _forget_traces():
    torch._dynamo.reset()
    FakeTensorMode.cache_clear()


def _add_convolutions(library, miopen):
    def add(name, tensor_count):
        theirs = torch.library.get_kernel(f"aten::{name}", "CPU")

        def kernel(keys, *args):
            tensors = args[:tensor_count]
            miopen.convolutions += 1
            if not _is_on("NHWC"):
                miopen.layout_copies += sum(not each.is_contiguous() for each in tensors)
                tensors = [each.clone(memory_format=torch.contiguous_format) for each in tensors]
            return theirs.call_boxed(keys, *tensors, *args[tensor_count:])

        library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)

    add("convolution", 2)
    add("convolution_backward", 3)


def _add_batch_norms(library, miopen):
    forward, backward = (torch.library.get_kernel(f"aten::native_batch_norm{end}", "CPU") for end in ("", "_backward"))

    def batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon, enabled):
        has_weights = weight is not None and bias is not None and weight.dtype == torch.float32
        has_layout = suggest_memory_format(x) == torch.contiguous_format or _is_on("NHWC_BATCHNORM")
        if enabled and has_weights and has_layout and x.dim() > 2 and x.dtype != torch.float64:
            x = x.contiguous(memory_format=suggest_memory_format(x))
            return aten.miopen_batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon)[0]
        return aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, epsilon)[0]

    def miopen_forward(keys, *args):
        miopen.batch_norms += 1
        return forward.call_boxed(keys, *args)

    def miopen_backward(keys, x, dy, *rest):
        *vectors, epsilon = rest
        miopen.batch_norms += 1
        return backward.call_boxed(keys, dy, x, *vectors, True, epsilon, [True] * 3)

    library.impl("batch_norm", batch_norm, "CompositeImplicitAutograd", allow_override=True)
    library.impl("miopen_batch_norm", miopen_forward, "CPU", with_keyset=True)
    library.impl("miopen_batch_norm_backward", miopen_backward, "CPU", with_keyset=True)
