"""Recording a PyTorch model's workload: its convolutions, batch norms, poolings and reductions. It needs PyTorch."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hipfind.kernels.dtypes import DType

Json = dict[str, Any]
_TYPES = {dtype.numpy.name: dtype.value for dtype in DType}
# Under inference_mode these arrive whole, and otherwise as the operators that they are made of.
_COMPOSITES = re.compile(
    r"(conv|conv_transpose|max_pool|avg_pool|adaptive_avg_pool)\dd|_convolution_mode|batch_norm|_batch_norm_impl_index"
)


def record_workload(model: Any, *args: Any, **kwargs: Any) -> str:
    """The workload of `model(*args, **kwargs)` and, if any output needs gradients, of its backward pass.

    The model's gradients and buffers, such as running statistics, are left as they were.
    """
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        with Recorder() as recorder:
            outputs = _needing_gradients(model(*args, **kwargs))
            inputs = _needing_gradients((args, kwargs, list(model.parameters())))
            if outputs and inputs:
                torch.autograd.grad(outputs, inputs, [torch.ones_like(out) for out in outputs], allow_unused=True)
    finally:
        with torch.no_grad():
            for buffer, saved in buffers:
                buffer.copy_(saved)
    return str(recorder.workload)


def _needing_gradients(nest: object) -> list[Any]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Records whatever runs inside `with Recorder() as recorder`, on any device, the meta device included."""

    def __init__(self) -> None:
        super().__init__()
        self.problems: list[Json] = []
        """One for each call, in order."""

    @property
    def workload(self) -> str:
        """JSON Lines, as `hipfind tune` reads them."""
        return "".join(json.dumps(problem) + "\n" for problem in self.problems)

    def __torch_dispatch__(self, operator: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__ if operator.namespace == "aten" else ""
        if name not in _READERS and _COMPOSITES.fullmatch(name):
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = operator(*args, **kwargs)
        if name in _READERS and args[0].layout == torch.strided and args[0].numel():
            parameters = operator._schema.arguments
            given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)}
            call = {parameter.name: parameter.default_value for parameter in parameters} | given | kwargs
            self.problems += _READERS[name](call, result if isinstance(result, tuple) else (result,))
        return result


def _tensor(tensor: Any, rank: int | None = None) -> Json:
    """`rank` adds the batch axis that a pooling's input may lack."""
    if 0 in tensor.stride():  # the gradient of a sum or a mean, which PyTorch makes dense before it calls a library
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    missing = [1] * ((rank or tensor.dim()) - tensor.dim())
    return {"lengths": [*missing, *tensor.shape], "strides": [*missing, *tensor.stride()], "dtype": _type(tensor)}


def _type(tensor: Any) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    return _TYPES.get(name, name)


def _per_axis(values: Sequence[int], axes: int) -> list[int]:
    return list(values) * (axes // len(values))


def _conv(call: Json, direction: str, x: Any, w: Any, y: Any) -> Json:
    options = {"pads": call["padding"], "strides": call["stride"], "dilations": call["dilation"]}
    return (
        {"operation": "conv", "direction": direction, "x": _tensor(x), "w": _tensor(w), "y": _tensor(y)}
        | {name: _per_axis(values, x.dim() - 2) for name, values in options.items()}
        | {"groups": call["groups"], "transposed": call["transposed"]}
    )


def _conv_forward(call: Json, results: Sequence[Any]) -> Iterator[Json]:
    yield _conv(call, "forward", call["input"], call["weight"], results[0])


def _conv_backward(call: Json, results: Sequence[Any]) -> Iterator[Json]:
    if call["output_mask"][0]:
        yield _conv(call, "backward_data", results[0], call["weight"], call["grad_output"])
    if call["output_mask"][1]:
        yield _conv(call, "backward_weights", call["input"], results[1], call["grad_output"])


def _batchnorm(call: Json, direction: str, **tensors: Any) -> Json:
    scale = {} if call["weight"] is None else {"scale_type": _type(call["weight"])}
    described = {name: _tensor(tensor) for name, tensor in tensors.items()}
    return {"operation": "batchnorm", "direction": direction, **described, **scale}


def _batchnorm_forward(call: Json, results: Sequence[Any]) -> Iterator[Json]:
    problem = _batchnorm(call, "training" if call["training"] else "inference", x=call["input"], y=results[0])
    yield problem | {"running": call["running_mean"] is not None}


def _batchnorm_backward(call: Json, results: Sequence[Any]) -> Iterator[Json]:
    if call.get("train", True):  # with frozen statistics, the backward pass is only a scaling
        x, dy = call["input"], call.get("grad_out", call.get("grad_output"))
        yield _batchnorm(call, "backward", x=x, dy=dy, dx=x if results[0] is None else results[0])


def _pooling(axes: int, call: Json, results: Sequence[Any]) -> Iterator[Json]:
    if max(call.get("dilation", [1])) > 1 or call.get("divisor_override"):
        return
    is_backward = "grad_output" in call
    x, y = (results[0], call["grad_output"]) if is_backward else (call["self"], results[0])
    problem = {
        "operation": "pooling",
        "direction": "backward" if is_backward else "forward",
        "mode": {None: "max", True: "avg_in", False: "avg"}[call.get("count_include_pad")],
        "x": _tensor(x, axes + 2),
        "y": _tensor(y, axes + 2),
        "window": _per_axis(call["kernel_size"], axes),
        "pads": _per_axis(call["padding"], axes),
        "strides": _per_axis(call["stride"] or call["kernel_size"], axes),
    }
    yield problem | ({"index_type": "uint64", "index_mode": "image"} if problem["mode"] == "max" else {})


def _reduce(op: str, call: Json, results: Sequence[Any]) -> Iterator[Json]:
    x = call["self"]
    if x.is_floating_point() and x.dim() and results[0].dtype == x.dtype:
        axes = sorted(axis % x.dim() for axis in call.get("dim") or range(x.dim()))
        yield {"operation": "reduce", "op": op, "x": _tensor(x), "axes": axes, "propagate_nan": op in ("min", "max")}


_READERS: dict[str, Callable[[Json, Sequence[Any]], Iterator[Json]]] = {
    "convolution": _conv_forward,
    "convolution_backward": _conv_backward,
    **{f"{maker}_batch_norm": _batchnorm_forward for maker in ("native", "cudnn", "miopen")},
    **{f"{maker}_batch_norm_backward": _batchnorm_backward for maker in ("native", "cudnn", "miopen")},
    **{
        name.format(axes) + direction: partial(_pooling, axes)
        for name in ("max_pool{}d_with_indices", "avg_pool{}d")
        for axes in (2, 3)
        for direction in ("", "_backward")
    },
    **{name: partial(_reduce, op) for name, op in {"sum": "add", "mean": "mean", "amin": "min", "amax": "max"}.items()},
}
