"""The custom operations that compiled graphs call. Each runs hipfind's kernel, or else PyTorch's own operators.

`operations/fused.py` has their bindings. The last argument of each names the session that it was compiled under.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._meta_registrations import pooling_output_shape
from torch.nn import functional

from hipfind.solvers.common.baseline import activate, activation_gradient
from hipfind.solvers.steps.problem import lengths_after
from hipfind.torch.compiled import window_indices
from hipfind.torch.dispatch import calls, hooks
from hipfind.torch.operations.binding import Binding
from hipfind.torch.operations.conv import ConvOptions, output_lengths
from hipfind.torch.operations.forms import blank
from hipfind.torch.operations.fused import FUSED_BINDINGS, ConvSwitches, NormOptions, conv_arguments, writing_into
from hipfind.torch.operations.pooling import PoolOptions
from hipfind.torch.operations.row_norms import RowNormOptions, rms_norm_gradients
from hipfind.torch.operations.steps import PARAMETERS, CallSteps, term_lengths, term_type
from hipfind.torch.session import session_named

aten = torch.ops.aten
_CONV = "SymInt[] strides, SymInt[] pads, SymInt[] dilations, bool transposed, SymInt[] output_pads, SymInt groups"
_POOL = "bool is_max, int[] window, int[] strides, int[] pads, bool ceil_mode, bool counts_pads, bool channels_last"
_NORM = "int groups, float epsilon, str activation, float slope, bool channels_last"
_ROW_NORM = "int[] axes, bool clamped, float epsilon, str activation, float slope, bool channels_last"
_library = torch.library.Library("hipfind", "DEF")

BINDINGS: dict[Any, Binding] = {}
"""By operation."""
INTO: dict[Any, Any] = {}
"""For an operation that can write y into a given tensor, the one that does. It takes that tensor first."""


class _Ways(NamedTuple):
    """Both take the operation's arguments, without the session."""

    empty: Callable[..., Sequence[Tensor]]
    pytorch: Callable[..., Sequence[Tensor]]


_WAYS: dict[Any, _Ways] = {}


def _define(name: str, parameters: str, results: int, ways: _Ways) -> Any:
    def packed(tensors: Sequence[Tensor]) -> Any:
        return tuple(tensors) if results > 1 else tensors[0]

    def fallback(*arguments: Any) -> Any:
        pairs = zip(ways.empty(*arguments[:-1]), ways.pytorch(*arguments[:-1]), strict=True)
        return packed([it if _has_form(it, wanted) else wanted.copy_(it) for wanted, it in pairs])

    schema = f"{name}({parameters}, str session) -> ({', '.join(['Tensor'] * results)})"
    _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(name, fallback, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hipfind::{name}", lambda *given: packed(ways.empty(*given[:-1])), lib=_library)
    BINDINGS[operation := getattr(torch.ops.hipfind, name).default] = FUSED_BINDINGS[name]
    _WAYS[operation] = ways
    return operation


def _define_into(operation: Any) -> None:
    def fallback(y: Tensor, *arguments: Any) -> None:
        y.copy_(_WAYS[operation].pytorch(*arguments[:-1])[0])

    binding, parameters = writing_into(BINDINGS[operation]), str(operation._schema).partition("(")[2]
    schema = f"{binding.title}(Tensor(a!) y, {parameters.rpartition(' -> ')[0]} -> ()"
    _library.define(schema, tags=(torch.Tag.needs_exact_strides,))
    _library.impl(binding.title, fallback, "CompositeExplicitAutograd")
    torch.library.register_fake(binding.name, lambda *_: None, lib=_library)
    INTO[operation] = getattr(torch.ops.hipfind, binding.title).default
    BINDINGS[INTO[operation]] = binding


def _run(binding: Binding, pytorch: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    return calls.run(binding, session_named(arguments[-1]), pytorch, arguments)


def _has_form(tensor: Tensor, wanted: Tensor) -> bool:
    return bool(tensor.dtype == wanted.dtype and tensor.stride() == wanted.stride())


def _conv_empty(x: Tensor, w: Tensor, _terms: object, _numbers: object, text: str, *rest: Any) -> list[Tensor]:
    (options, switches), steps = conv_arguments(rest), CallSteps.read(text)
    lengths = lengths_after(steps.stores, output_lengths(lengths_after(steps.loads, tuple(x.shape)), w.shape, options))
    statistics = [x.new_empty(term_lengths(it, lengths), dtype=term_type(it, x.dtype)) for it in steps.outputs.values()]
    return [blank(lengths, x.dtype, ConvSwitches(*switches).channels_last, x.device), *statistics]


def _conv_pytorch(x: Tensor, w: Tensor, terms: Any, numbers: Any, text: str, *rest: Any) -> list[Tensor]:
    options = conv_arguments(rest)[0]
    return CallSteps.read(text).in_pytorch(lambda x, bias: aten.convolution(x, w, bias, *options), x, terms, numbers)


def _with_variance(way: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
    y, mean, *variance = way(*arguments)
    return [y, mean, variance[0] if variance else mean.new_empty(0, dtype=torch.float32)]


def _gradient_empty(index: int, dy: Tensor, x: Tensor, w: Tensor, *rest: Any) -> list[Tensor]:
    return [blank((x, w)[index].shape, dy.dtype, channels_last=rest[-1], device=dy.device)]


def _gradient_pytorch(index: int, dy: Tensor, x: Tensor, w: Tensor, *rest: Any) -> list[Tensor]:
    options: ConvOptions = conv_arguments(rest)[0]
    return [aten.convolution_backward(dy, x, w, None, *options, [index == 0, index == 1, False])[index]]


def _data_gradient_empty(
    dy: Tensor, x: Tensor, w: Tensor, _terms: Any, _numbers: Any, text: str, *rest: Any
) -> list[Tensor]:
    sums = [
        dy.new_empty(term_lengths(it, x.shape), dtype=torch.float32) for it in CallSteps.read(text).outputs.values()
    ]
    return [*_gradient_empty(0, dy, x, w, *rest), *sums]


def _data_gradient_pytorch(
    dy: Tensor, x: Tensor, w: Tensor, terms: Any, numbers: Any, text: str, *rest: Any
) -> list[Tensor]:
    (dx,) = _gradient_pytorch(0, dy, x, w, *rest)
    return CallSteps.read(text).stored_in_pytorch(dx, terms, numbers)


def _linear_empty(x: Tensor, w: Tensor, _terms: object, _numbers: object, text: str, _tf32: bool) -> list[Tensor]:
    return [x.new_empty(lengths_after(CallSteps.read(text).stores, (x.shape[0], w.shape[0])))]


def _linear_pytorch(x: Tensor, w: Tensor, terms: Any, numbers: Any, text: str, _tf32: bool) -> list[Tensor]:
    return CallSteps.read(text).in_pytorch(lambda x, bias: functional.linear(x, w, bias), x, terms, numbers)


def _pool_empty(x: Tensor, *rest: Any) -> list[Tensor]:
    options = PoolOptions(*rest)
    sizes = zip(x.shape[2:], options.window, options.pads, options.strides, strict=True)
    image = [pooling_output_shape(*each, 1, options.ceil_mode) for each in sizes]
    return [blank((*x.shape[:2], *image), x.dtype, options.channels_last, x.device)]


def _pool_pytorch(x: Tensor, *rest: Any) -> list[Tensor]:
    options = PoolOptions(*rest)
    return [getattr(aten, f"{'max' if options.is_max else 'avg'}_pool{x.dim() - 2}d")(x, *options.for_pytorch)]


def _indexed_pool_empty(x: Tensor, *rest: Any) -> list[Tensor]:
    (y,) = _pool_empty(x, *rest)
    return [y, blank(y.shape, torch.uint8, PoolOptions(*rest).channels_last, x.device)]


def _indexed_pool_pytorch(x: Tensor, *rest: Any) -> list[Tensor]:
    options = PoolOptions(*rest)
    y, in_image = getattr(aten, f"max_pool{x.dim() - 2}d_with_indices")(x, *options.for_pytorch)
    return [y, window_indices.from_image(in_image, x.shape[2:], options)]


def _pool_backward_empty(dy: Tensor, _indices: Tensor, image: Sequence[int], *rest: Any) -> list[Tensor]:
    return [blank((*dy.shape[:2], *image), dy.dtype, PoolOptions(*rest).channels_last, dy.device)]


def _pool_backward_pytorch(dy: Tensor, indices: Tensor, image: Sequence[int], *rest: Any) -> list[Tensor]:
    options, (like_x,) = PoolOptions(*rest), _pool_backward_empty(dy, indices, image, *rest)
    backward = getattr(aten, f"max_pool{len(image)}d_with_indices_backward")
    return [backward(dy, like_x, *options.for_pytorch, window_indices.to_image(indices, image, options))]


def _norm_empty(x: Tensor, scale: Tensor, bias: Tensor, residual: object, *rest: Any) -> list[Tensor]:
    options = NormOptions(*rest)
    lengths = (x.shape[0], options.groups) if options.groups else (x.shape[1],)
    statistics = (x.new_empty(lengths, dtype=torch.float32) for _ in range(2))
    return [blank(x.shape, x.dtype, options.channels_last, x.device), *statistics]


def _in_widest_type(*tensors: Tensor) -> list[Tensor]:
    """PyTorch's group norm takes one type, without gaps. fp32 parameters stand for a norm that was traced in fp32."""
    dtype = reduce(torch.promote_types, (each.dtype for each in tensors))
    return [each.to(dtype).contiguous() for each in tensors]


def _norm_pytorch(x: Tensor, scale: Tensor, bias: Tensor, residual: Tensor | None, *rest: Any) -> list[Tensor]:
    groups, epsilon, activation, slope, _ = NormOptions(*rest)
    if groups:
        tensors = _in_widest_type(x, scale, bias)
        y, mean, inverse = aten.native_group_norm(*tensors, *_sizes(x), groups, epsilon)
        y = y.to(x.dtype)
    else:
        y, mean, inverse = aten.native_batch_norm(x, scale, bias, None, None, True, 0.0, epsilon)
    return [activate(activation, y if residual is None else y.add_(residual), slope), mean, inverse]


def _shifted_empty(x: Tensor, _shift: Tensor, scale: Tensor, bias: Tensor, *rest: Any) -> list[Tensor]:
    return _norm_empty(x, scale, bias, None, *rest)


def _shifted_pytorch(x: Tensor, shift: Tensor, scale: Tensor, bias: Tensor, *rest: Any) -> list[Tensor]:
    return _norm_pytorch(x + shift[(..., *[None] * (x.dim() - 2))], scale, bias, None, *rest)


def _tracking_empty(running_mean: Tensor, running_variance: Tensor, momentum: float, *rest: Any) -> list[Tensor]:
    return _norm_empty(*rest)


def _tracking_pytorch(running_mean: Tensor, running_variance: Tensor, momentum: float, *rest: Any) -> list[Tensor]:
    x, scale, bias, residual, *others = rest
    options = NormOptions(*others)
    vectors = scale.to(running_mean.dtype), bias.to(running_mean.dtype), running_mean, running_variance
    y, mean, inverse = aten.native_batch_norm(x, *vectors, True, momentum, options.epsilon)
    return [activate(options.activation, y if residual is None else y.add_(residual), options.slope), mean, inverse]


def _norm_backward_empty(dy: Tensor, x: Tensor, scale: Tensor, *rest: Any) -> list[Tensor]:
    _bias, _mean, _inverse, *options = rest
    dx = blank(x.shape, x.dtype, NormOptions(*options).channels_last, x.device)
    return [dx, scale.new_empty(scale.shape), scale.new_empty(scale.shape)]


def _norm_backward_pytorch(dy: Tensor, x: Tensor, scale: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    mean, inverse, groups, epsilon, activation, slope, _ = rest
    if activation != "none":
        before = _norm_pytorch(x, scale, bias, None, groups, epsilon, "none", 0.0, False)[0]
        dy = activation_gradient(activation, dy, before, slope)
    if groups:
        dy, x, scale = _in_widest_type(dy, x, scale)
        statistics = mean.to(x.dtype), inverse.to(x.dtype)
        return list(aten.native_group_norm_backward(dy, x, *statistics, scale, *_sizes(x), groups, [True] * 3))
    vectors = (each if x.is_cuda else each.to(scale.dtype) for each in (mean, inverse))
    return list(aten.native_batch_norm_backward(dy, x, scale, None, None, *vectors, True, epsilon, [True] * 3))


def _row_norm_empty(x: Tensor, scale: Tensor, bias: Tensor | None, residual: object, *rest: Any) -> list[Tensor]:
    options = RowNormOptions(*rest)
    lengths = [1 if axis in options.axes else length for axis, length in enumerate(x.shape)]
    statistics = (x.new_empty(each, dtype=torch.float32) for each in ([0] if bias is None else lengths, lengths))
    return [blank(x.shape, x.dtype, options.channels_last, x.device), *statistics]


def _row_norm_pytorch(
    x: Tensor, scale: Tensor, bias: Tensor | None, residual: Tensor | None, *rest: Any
) -> list[Tensor]:
    axes, clamped, epsilon, activation, slope, _ = RowNormOptions(*rest)
    last, mean = list(range(-len(axes), 0)), x.new_empty(0)
    rows = x.movedim(axes, last)
    if bias is not None:
        y, mean, inverse = aten.native_layer_norm(rows, scale.shape, scale.to(x.dtype), bias.to(x.dtype), epsilon)
        mean = mean.movedim(last, axes)
    elif clamped:
        lengths = torch.linalg.vector_norm(rows, dim=last, keepdim=True, dtype=torch.float32)
        inverse = (lengths.square_() / scale.numel()).clamp_min_(epsilon).rsqrt_()
        y = (rows * inverse).mul_(scale)
    else:
        y, inverse = aten._fused_rms_norm(rows, scale.shape, scale.to(x.dtype), epsilon)
    y = y.movedim(last, axes)
    return [activate(activation, y if residual is None else y.add_(residual), slope), mean, inverse.movedim(last, axes)]


def _row_backward_empty(dy: Tensor, x: Tensor, scale: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape), scale.new_empty(scale.shape), scale.new_empty([0] if bias is None else scale.shape)]


def _row_backward_pytorch(dy: Tensor, x: Tensor, scale: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    """Only for the last axes."""
    mean, inverse, *others = rest
    options = RowNormOptions(*others)
    if options.activation != "none":
        before = _row_norm_pytorch(x, scale, bias, None, *options._replace(activation="none"))[0]
        dy = activation_gradient(options.activation, dy, before, options.slope)
    if bias is None:
        gradients = aten._fused_rms_norm_backward if x.is_cuda else rms_norm_gradients
        return [*gradients(dy, x, scale.shape, inverse, scale.to(x.dtype), [True] * 2), x.new_empty(0)]
    scale = scale.to(x.dtype) if x.is_cuda else scale.float()  # on the cpu, fp32 statistics need fp32 parameters
    return list(aten.native_layer_norm_backward(dy, x, scale.shape, mean, inverse, scale, scale, [True] * 3))


def _sizes(x: Tensor) -> tuple[int, int, int]:
    return x.shape[0], x.shape[1], x.shape[2:].numel()


_FORWARD = f"Tensor x, Tensor w, {PARAMETERS}, {_CONV}, bool tf32, bool channels_last, bool constant_weights"
conv = _define("conv", _FORWARD, 1, _Ways(_conv_empty, _conv_pytorch))
conv_with_statistics = _define(
    "conv_with_statistics",
    _FORWARD,
    3,
    _Ways(partial(_with_variance, _conv_empty), partial(_with_variance, _conv_pytorch)),
)
"""It also gives the mean and the variance of its last step."""
CONVS = (conv, conv_with_statistics)
_BACKWARD_DATA = f"Tensor dy, Tensor x, Tensor w, {PARAMETERS}, {_CONV}, bool tf32, bool channels_last"
_DATA_GRADIENT = _Ways(_data_gradient_empty, _data_gradient_pytorch)
conv_backward_data = _define("conv_backward_data", _BACKWARD_DATA, 1, _DATA_GRADIENT)
conv_backward_data_with_sums = _define("conv_backward_data_with_sums", _BACKWARD_DATA, 3, _DATA_GRADIENT)
"""It also gives the two sums of its last step."""
conv_backward_weights = _define(
    "conv_backward_weights",
    f"Tensor dy, Tensor x, Tensor w, {_CONV}, bool tf32, bool channels_last",
    1,
    _Ways(partial(_gradient_empty, 1), partial(_gradient_pytorch, 1)),
)
linear = _define("linear", f"Tensor x, Tensor w, {PARAMETERS}, bool tf32", 1, _Ways(_linear_empty, _linear_pytorch))
pool = _define("pool", f"Tensor x, {_POOL}", 1, _Ways(_pool_empty, _pool_pytorch))
pool_with_indices = _define(
    "pool_with_indices", f"Tensor x, {_POOL}", 2, _Ways(_indexed_pool_empty, _indexed_pool_pytorch)
)
"""A maximum, and for each result its row-major position in its window, as one byte."""
pool_backward = _define(
    "pool_backward",
    f"Tensor dy, Tensor indices, int[] image, {_POOL}",
    1,
    _Ways(_pool_backward_empty, _pool_backward_pytorch),
)
norm = _define(
    "norm", f"Tensor x, Tensor scale, Tensor bias, Tensor? residual, {_NORM}", 3, _Ways(_norm_empty, _norm_pytorch)
)
tracking_norm = _define(
    "tracking_norm",
    "Tensor(a!) running_mean, Tensor(b!) running_variance, float momentum,"
    f" Tensor x, Tensor scale, Tensor bias, Tensor? residual, {_NORM}",
    3,
    _Ways(_tracking_empty, _tracking_pytorch),
)
"""`norm` as a batchnorm that also updates its running statistics in place."""
shifted_norm = _define(
    "shifted_norm",
    f"Tensor x, Tensor shift, Tensor scale, Tensor bias, {_NORM}",
    3,
    _Ways(_shifted_empty, _shifted_pytorch),
)
"""A group norm that first adds a value to each channel of each image."""
norm_backward = _define(
    "norm_backward",
    f"Tensor dy, Tensor x, Tensor scale, Tensor? bias, Tensor mean, Tensor inverse, {_NORM}",
    3,
    _Ways(_norm_backward_empty, _norm_backward_pytorch),
)
row_norm = _define(
    "row_norm",
    f"Tensor x, Tensor scale, Tensor? bias, Tensor? residual, {_ROW_NORM}",
    3,
    _Ways(_row_norm_empty, _row_norm_pytorch),
)
"""A layer norm or, with no bias, an RMS norm, whose mean and dbias are then empty."""
row_norm_backward = _define(
    "row_norm_backward",
    f"Tensor dy, Tensor x, Tensor scale, Tensor? bias, Tensor? mean, Tensor inverse, {_ROW_NORM}",
    3,
    _Ways(_row_backward_empty, _row_backward_pytorch),
)
for _operation in (conv, pool, row_norm):
    _define_into(_operation)
hooks.install(BINDINGS.values(), ("CPU", "CUDA"), _run)
