"""Random calls of every operator that eager mode takes: odd strides, axes of length 1, and mistakes.

A layer is drawn once and then called at several sizes, as a job would.
"""

import math
import random

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

LAYOUTS = ("contiguous", "contiguous", "channels last", "channels last", "permuted", "gaps", "expanded", "odd ones")


def tensor(draw, lengths, dtype, layout):
    """`odd ones` gives each axis of length 1 a stride of its own."""
    rank, values = len(lengths), torch.randn(lengths).to(dtype)
    order = list(range(rank))
    if layout == "channels last" and rank > 2:
        order = [0, *range(2, rank), 1]
    elif layout in ("permuted", "odd ones"):
        draw.shuffle(order)
    strides, inner = [0] * rank, 1
    for axis in reversed(order):
        is_odd = layout == "odd ones" and lengths[axis] == 1
        strides[axis] = draw.choice((1, 3, 1000)) if is_odd else inner
        inner *= lengths[axis] + (layout == "gaps" and draw.random() < 0.5)
    made = torch.empty_strided(lengths, strides, dtype=dtype).copy_(values)
    return made.narrow(0, 0, 1).expand(lengths) if layout == "expanded" else made


class Layer:
    def __init__(self, seed, kinds, dtypes, layouts=LAYOUTS):
        self.seed, draw = seed, random.Random(seed)
        self.kind, self.dtype = draw.choice(kinds), draw.choice(dtypes)
        self.axes, self.channels = draw.choice((1, 2, 2, 2, 3)), draw.choice((1, 2, 4, 8))
        self.layout, self.other_layout = draw.choice(layouts), draw.choice(layouts)
        self.is_short = [draw.random() < 0.25 for _ in range(self.axes + 1)]
        self.is_mistaken = draw.random() < 0.15

    def __repr__(self):
        return f"Layer({vars(self)})"

    def inputs(self, size):
        """The function and its tensors, made anew. The same size gives the same ones."""
        torch.manual_seed(size)
        sizes = random.Random(size)
        batch, *image = (
            1 if is_short else sizes.randint(2, 5 if at == 0 else 9) for at, is_short in enumerate(self.is_short)
        )
        draw = random.Random(-self.seed - 1)
        x = tensor(draw, [batch, self.channels, *image], self.dtype, self.layout)
        function, others = getattr(self, f"_{self.kind}")(draw)
        return function, [x, *others]

    def outcome(self, size, gradients=True):
        """The results, the gradients, and the inputs afterwards. Or else the error."""
        function, inputs = self.inputs(size)
        is_lazy = size % 2 == 1 and all(each is None or each.is_contiguous() for each in inputs)
        originals = inputs
        inputs = [each if each is None or not is_lazy else each._lazy_clone() for each in inputs]
        leaves = [each.requires_grad_() for each in inputs[:3] if each is not None and gradients]
        torch._C._set_mkldnn_enabled(not self.is_short[-1])  # oneDNN crashes on some images that are one pixel wide
        try:
            y, *rest = tree_leaves(function(*inputs))
            dy = tensor(random.Random(size), list(y.shape), y.dtype, self.other_layout) if y.numel() > 1 else None
            if self.kind == "instance_norm" and dy is not None and dy.flatten(0, 1).stride(0) == 1:
                dy = dy.contiguous()  # where instances are the inner axis, PyTorch's cpu gradients can be wrong
            derived = torch.autograd.grad(y, leaves, dy, allow_unused=True) if leaves and y.numel() else []
        except (RuntimeError, ValueError, IndexError) as error:
            return f"{type(error).__name__}: {error}"
        finally:
            torch._C._set_mkldnn_enabled(True)
        return [each.detach() for each in (y, *rest, *derived, *inputs, *originals) if each is not None]

    def _vector(self, draw, length, may_lack=True):
        if may_lack and draw.random() < 0.3:
            return None
        length += self.is_mistaken and draw.random() < 0.3
        return tensor(draw, [length], self.dtype, draw.choice(("contiguous", "contiguous", "gaps"))).abs_().add_(0.5)

    def _per_axis(self, draw, choices):
        wrong = [-1, 0] if self.is_mistaken and draw.random() < 0.3 else []
        return [draw.choice([*choices, *wrong]) for _ in range(self.axes)]

    def _conv(self, draw, transposed=False):
        groups = draw.choice([count for count in (1, 1, 2, self.channels) if self.channels % count == 0])
        outputs = groups * draw.choice((1, 2, 4))
        first = [self.channels, outputs // groups] if transposed else [outputs, self.channels // groups]
        first[1] += self.is_mistaken and draw.random() < 0.3
        taps = [draw.choice((1, 1, 2, 3)) for _ in range(self.axes)]
        w = tensor(draw, first + taps, self.dtype, draw.choice(("contiguous", self.layout, self.other_layout)))
        strides, pads, dilations = (self._per_axis(draw, each) for each in ((1, 1, 2), (0, 1), (1, 1, 2)))
        extra = [draw.randrange(max(stride, 1) + self.is_mistaken) * transposed for stride in strides]
        options = (strides, pads, dilations, transposed, extra, groups)
        return lambda x, w, bias: torch.convolution(x, w, bias, *options), [w, self._vector(draw, outputs)]

    def _conv_transpose(self, draw):
        return self._conv(draw, transposed=True)

    def _batch_norm(self, draw, function=functional.batch_norm):
        training, momentum, epsilon = draw.random() < 0.6, draw.choice((0.1, 0.7)), draw.choice((1e-3, 0.5))
        tracks = not training or draw.random() < 0.7
        vectors = [self._vector(draw, self.channels) for _ in range(2)]
        vectors += [self._vector(draw, self.channels, False) if tracks else None for _ in range(2)]
        return lambda x, scale, bias, *running: function(x, *running, scale, bias, training, momentum, epsilon), vectors

    def _instance_norm(self, draw):
        return self._batch_norm(draw, functional.instance_norm)

    def _group_norm(self, draw):
        groups = 3 if self.is_mistaken else math.gcd(self.channels, draw.choice((1, 2, 8)))
        vectors = [self._vector(draw, self.channels) for _ in range(2)]
        return lambda x, scale, bias: functional.group_norm(x, groups, scale, bias, 0.1), vectors

    def _pool(self, draw):
        window, strides = self._per_axis(draw, (1, 2, 3)), self._per_axis(draw, (1, 2, 3))
        pads = [draw.randint(0, max(taps, 0) // 2 + self.is_mistaken) for taps in window]
        name, options = draw.choice(
            [("max", {"return_indices": True}), ("avg", {}), ("avg", {"count_include_pad": False})]
        )
        pool, options["ceil_mode"] = getattr(functional, f"{name}_pool{self.axes}d"), draw.random() < 0.4
        is_batched = draw.random() < 0.8
        return lambda x: pool(x if is_batched else x[0], window, strides, pads, **options), []

    def _adaptive_pool(self, draw):
        outputs, is_batched = self._per_axis(draw, (1, 2, 3, 5)), draw.random() < 0.8
        name, options = draw.choice([("max", {"return_indices": True}), ("avg", {})])
        pool = getattr(functional, f"adaptive_{name}_pool{self.axes}d")
        return lambda x: pool(x if is_batched else x[0], outputs, **options), []

    def _layer_norm(self, draw, function=functional.layer_norm, parameters=2, epsilons=(1e-3, 0.5)):
        """The channels are moved last, as models do. They may be cut into two axes."""
        shape = draw.choice([[self.channels]] * 2 + [[math.gcd(self.channels, 2), max(self.channels // 2, 1)]])
        vectors = [self._vector(draw, self.channels) for _ in range(parameters)]
        vectors = [it.unflatten(0, shape) if it is not None and len(it) == self.channels else it for it in vectors]
        epsilon = draw.choice(epsilons)
        return lambda x, *given: function(x.movedim(1, -1).unflatten(-1, shape), shape, *given, epsilon), vectors

    def _rms_norm(self, draw):
        return self._layer_norm(draw, functional.rms_norm, 1, (None, 0.5) if self.channels > 2 else (0.5,))

    def _reduce(self, draw):
        name, keepdim = draw.choice(("sum", "mean", "amax", "amin")), draw.random() < 0.5
        rank = self.axes + 2
        axes = draw.sample(range(-rank - 1, rank + 1) if self.is_mistaken else range(rank), draw.randint(1, 2))
        return lambda x: getattr(torch, name)(x, axes, keepdim), []


KINDS = (
    *("conv", "conv", "conv_transpose", "batch_norm", "instance_norm", "group_norm", "layer_norm", "rms_norm"),
    *("pool", "pool", "adaptive_pool", "reduce"),
)
