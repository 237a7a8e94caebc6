"""The custom operations that compiled graphs call. Each runs hipfind's kernel, or else PyTorch's own operators.

`CALLS` gives the problem behind a call without running it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hipfind.client import problems
from hipfind.client.problems import blank
from hipfind.solvers.common.baseline import activate, activation_gradient
from hipfind.torch.eager.conv import describe_convolution_backward, hashable
from hipfind.torch.eager.norms import describe_norm_backward, saved_statistics
from hipfind.torch.launching import Scalars
from hipfind.torch.replay.kernels import Override, Overrides
from hipfind.torch.sites import Describe, Described, run

aten = torch.ops.aten
_CONV = (
    "SymInt[] strides, SymInt[] pads, SymInt[] dilations, bool transposed, SymInt[] output_pads, SymInt groups,"
    " bool tf32"
)
_NORM = "int groups, float epsilon, str activation, float slope, bool channels_last"
_library = torch.library.Library("hipfind", "DEF")


class SiteCall(NamedTuple):
    """The arguments of `sites.run`."""

    describe: Describe
    options: tuple[Any, ...]
    scalars: Scalars
    tensors: dict[str, Any]


CALLS: dict[Any, Callable[..., SiteCall]] = {}
_OVERRIDES: dict[str, Override] = {}


def _define(
    schema: str,
    outputs: Sequence[str],
    call: Callable[..., SiteCall],
    empty: Callable[..., Sequence[Tensor]],
    pytorch: Callable[..., Sequence[Tensor]],
) -> Any:
    def packed(results: Sequence[Tensor]) -> Any:
        return tuple(results) if len(results) > 1 else results[0]

    def ours(_: object, *args: Any) -> Any:
        given = call(*args)
        return packed([given.tensors[name] for name in outputs]) if run(*given) else None

    def fallback(*args: Any) -> Any:
        pairs = zip(empty(*args), pytorch(*args), strict=True)
        return packed([it if _has_form(it, wanted) else wanted.copy_(it) for wanted, it in pairs])

    name = _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, fallback, "CompositeExplicitAutograd")
    _OVERRIDES[name] = ours
    torch.library.register_fake(f"hipfind::{name}", lambda *args: packed(empty(*args)), lib=_library)
    CALLS[operation := getattr(torch.ops.hipfind, name).default] = call
    return operation


def _has_form(tensor: Tensor, wanted: Tensor) -> bool:
    return bool(tensor.dtype == wanted.dtype and tensor.stride() == wanted.stride())


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.dim() - 2))


def _conv_call(x: Tensor, w: Tensor, scale: Tensor | None, bias: Tensor | None, residual: Any, *rest: Any) -> SiteCall:
    *options, tf32, activation, slope, channels_last, constant = rest
    tensors = {"x": x, "w": w, "scale": scale, "bias": bias, "residual": residual}
    terms = (hashable(*options), tf32, activation, channels_last, constant)
    return SiteCall(
        describe_fused_convolution, terms, {"slope": slope} if activation == "leaky_relu" else None, tensors
    )


def describe_fused_convolution(
    options: Sequence[Any], tf32: bool, activation: str, channels_last: bool, constant: bool, **tensors: Any
) -> Described:
    x, w = tensors["x"], tensors["w"]
    y = blank(problems.conv_shape(x, w, options), x.dtype, channels_last)
    fields = problems.channel_fields(tensors["scale"], tensors["bias"])
    fields |= {"residual": tensors["residual"] is not None, "activation": activation}
    return Described(problems.conv("forward", x, w, y, options, tf32, **fields), {"y": y}, constant)


def _conv_empty(x: Tensor, w: Tensor, *rest: Any) -> list[Tensor]:
    return [blank(problems.conv_shape(x, w, rest[3:9]), x.dtype, rest[-2], x.device)]


def _conv_pytorch(x: Tensor, w: Tensor, scale: Any, bias: Any, residual: Any, *rest: Any) -> list[Tensor]:
    *options, _, activation, slope, _, _ = rest
    y = aten.convolution(x, w, None, *options)
    if scale is not None and bias is not None:
        torch.addcmul(_per_channel(bias, y), y, _per_channel(scale, y), out=y)
    elif scale is not None:
        y *= _per_channel(scale, y)
    elif bias is not None:
        y += _per_channel(bias, y)
    return [activate(activation, y if residual is None else y.add_(residual), slope)]


def _norm_call(x: Tensor, scale: Tensor, bias: Tensor, residual: Tensor | None, *rest: Any) -> SiteCall:
    groups, epsilon, activation, slope, channels_last = rest
    tensors = {"x": x, "scale": scale, "bias": bias, "residual": residual}
    scalars = {"epsilon": epsilon, "slope": slope}
    return SiteCall(describe_fused_norm, (groups, activation, channels_last), scalars, tensors)


def describe_fused_norm(groups: int, activation: str, channels_last: bool, *, x: Tensor, **rest: Any) -> Described:
    """With no groups, it is a batchnorm in training."""
    data = {"x": x, "y": blank(x.shape, x.dtype, channels_last)}
    kind = ("groupnorm", "forward") if groups else ("batchnorm", "training")
    running = problems.running_fields(rest.get("running_mean"))
    fields = {"groups": groups} if groups else running | {"residual": rest["residual"] is not None}
    problem = problems.norm(*kind, data, rest["scale"], saved=True, activation=activation, **fields)
    return Described(problem, {"y": data["y"]} | saved_statistics(x, groups))


def _norm_empty(x: Tensor, scale: Tensor, bias: Tensor, residual: object, groups: int, *rest: Any) -> list[Tensor]:
    lengths = (x.shape[0], groups) if groups else (x.shape[1],)
    return [blank(x.shape, x.dtype, rest[-1], x.device), *(x.new_empty(lengths, dtype=torch.float32) for _ in range(2))]


def _norm_pytorch(x: Tensor, scale: Tensor, bias: Tensor, residual: Tensor | None, *rest: Any) -> list[Tensor]:
    groups, epsilon, activation, slope, _ = rest
    if groups:
        vectors = scale.to(x.dtype), bias.to(x.dtype)
        y, mean, inverse = aten.native_group_norm(x.contiguous(), *vectors, *_sizes(x), groups, epsilon)
    else:
        y, mean, inverse = aten.native_batch_norm(x, scale, bias, None, None, True, 0.0, epsilon)
    return [activate(activation, y if residual is None else y.add_(residual), slope), mean, inverse]


def _tracking_call(running_mean: Tensor, running_variance: Tensor, momentum: float, *rest: Any) -> SiteCall:
    call = _norm_call(*rest)
    running = {"running_mean": running_mean, "running_variance": running_variance}
    return call._replace(scalars={**(call.scalars or {}), "average_factor": momentum}, tensors=call.tensors | running)


def _tracking_pytorch(running_mean: Tensor, running_variance: Tensor, momentum: float, *rest: Any) -> list[Tensor]:
    x, scale, bias, residual, _, epsilon, activation, slope, _ = rest
    vectors = scale.to(running_mean.dtype), bias.to(running_mean.dtype), running_mean, running_variance
    y, mean, inverse = aten.native_batch_norm(x, *vectors, True, momentum, epsilon)
    return [activate(activation, y if residual is None else y.add_(residual), slope), mean, inverse]


def _norm_backward_call(dy: Tensor, x: Tensor, scale: Tensor, bias: Tensor | None, *rest: Any) -> SiteCall:
    mean, inverse, groups, _, activation, slope, channels_last = rest
    tensors = {"x": x, "dy": dy, "scale": scale, "bias": bias, "saved_mean": mean, "saved_inv_variance": inverse}
    return SiteCall(describe_norm_backward, (groups, activation, channels_last), {"slope": slope}, tensors)


def _norm_backward_empty(dy: Tensor, x: Tensor, scale: Tensor, *rest: Any) -> list[Tensor]:
    return [blank(x.shape, x.dtype, rest[-1], x.device), scale.new_empty(scale.shape), scale.new_empty(scale.shape)]


def _norm_backward_pytorch(dy: Tensor, x: Tensor, scale: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    mean, inverse, groups, epsilon, activation, slope, _ = rest
    if activation != "none":
        before = _norm_pytorch(x, scale, bias, None, groups, epsilon, "none", 0.0, False)[0]
        dy = activation_gradient(activation, dy, before, slope)
    if groups:
        vectors = (each.to(x.dtype) for each in (mean, inverse, scale))
        data = dy.contiguous(), x.contiguous()
        return list(aten.native_group_norm_backward(*data, *vectors, *_sizes(x), groups, [True] * 3))
    vectors = (each if x.is_cuda else each.to(scale.dtype) for each in (mean, inverse))
    return list(aten.native_batch_norm_backward(dy, x, scale, None, None, *vectors, True, epsilon, [True] * 3))


def _sizes(x: Tensor) -> tuple[int, int, int]:
    return x.shape[0], x.shape[1], x.shape[2:].numel()


def _define_conv_backward(name: str, output: str) -> Any:
    index = ("dx", "dw").index(output)

    def call(dy: Tensor, x: Tensor, w: Tensor, *rest: Any) -> SiteCall:
        terms = (hashable(*rest[:6]), rest[6], output, rest[7])
        return SiteCall(describe_convolution_backward, terms, None, {"dy": dy, "x": x, "w": w})

    def empty(dy: Tensor, *rest: Any) -> list[Tensor]:
        return [blank(rest[index].shape, dy.dtype, rest[-1], dy.device)]

    def pytorch(dy: Tensor, x: Tensor, w: Tensor, *rest: Any) -> list[Tensor]:
        return [aten.convolution_backward(dy, x, w, None, *rest[:6], [index == 0, index == 1, False])[index]]

    schema = f"{name}(Tensor dy, Tensor x, Tensor w, {_CONV}, bool channels_last) -> Tensor"
    return _define(schema, [output], call, empty, pytorch)


conv = _define(
    f"conv(Tensor x, Tensor w, Tensor? scale, Tensor? bias, Tensor? residual, {_CONV},"
    " str activation, float slope, bool channels_last, bool constant_weights) -> Tensor",
    ["y"],
    _conv_call,
    _conv_empty,
    _conv_pytorch,
)
conv_backward_data = _define_conv_backward("conv_backward_data", "dx")
conv_backward_weights = _define_conv_backward("conv_backward_weights", "dw")
norm = _define(
    f"norm(Tensor x, Tensor scale, Tensor bias, Tensor? residual, {_NORM}) -> (Tensor, Tensor, Tensor)",
    ["y", "saved_mean", "saved_inv_variance"],
    _norm_call,
    _norm_empty,
    _norm_pytorch,
)
tracking_norm = _define(
    "tracking_norm(Tensor(a!) running_mean, Tensor(b!) running_variance, float momentum,"
    f" Tensor x, Tensor scale, Tensor bias, Tensor? residual, {_NORM}) -> (Tensor, Tensor, Tensor)",
    ["y", "saved_mean", "saved_inv_variance"],
    _tracking_call,
    lambda running_mean, running_variance, momentum, *rest: _norm_empty(*rest),
    _tracking_pytorch,
)
"""`norm` as a batchnorm that also updates its running statistics in place."""
norm_backward = _define(
    f"norm_backward(Tensor dy, Tensor x, Tensor scale, Tensor? bias, Tensor mean, Tensor inverse, {_NORM})"
    " -> (Tensor, Tensor, Tensor)",
    ["dx", "dscale", "dbias"],
    _norm_backward_call,
    _norm_backward_empty,
    _norm_backward_pytorch,
)
_overrides = Overrides("hipfind", _OVERRIDES, ("CPU", "CUDA"))
