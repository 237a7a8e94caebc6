"""Random small models give under the back end what they give in eager mode: values, strides, side effects and errors.

Where Inductor itself differs from eager mode, as it does in some strides, NaNs and errors, its answer is right too.
So are the strides that PyTorch traces, which for an axis of length 1 are not always those of its kernel.
"""

import math
import random
from dataclasses import dataclass, field
from functools import cache, partial

import pytest

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.nn import functional  # noqa: E402

import hipfind.torch  # noqa: E402
from support.tools import THOROUGH  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("unmeasured", "no_compiled_graphs"),
    pytest.mark.filterwarnings("ignore:.*lazy_clone"),
]
SEEDS = range(100) if THOROUGH else (0, 1, 2, 3, 75)  # in the last, an output with open sizes has axes of length 1
LINEAR_SEEDS = range(60) if THOROUGH else [1]
FUSED_SEEDS = range(100) if THOROUGH else [0]
BLOCK_SEEDS = range(60) if THOROUGH else [0]
AUTOCAST_SEEDS = range(60) if THOROUGH else [0]
SMOOTH = [functional.silu, functional.gelu, partial(functional.gelu, approximate="tanh"), torch.sigmoid]
KINKED = [
    torch.relu,
    torch.relu_,
    functional.relu6,
    functional.hardswish,
    partial(functional.leaky_relu, negative_slope=-2),
]
FLAWS = ["none"] * 5 + ["value"] * 3 + ["length", "type"]
PRECISION = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@dataclass
class Form:
    """A tensor's values, and how they lie in memory."""

    values: torch.Tensor
    order: list
    step: int
    offset: int
    storage: str
    needs_gradient: bool

    def build(self, dtype=None):
        values = self.values.to(dtype or self.values.dtype)
        strides, stride = [0] * values.dim(), self.step
        for axis in reversed(self.order):
            strides[axis], stride = stride, stride * values.shape[axis]
        tensor = values.new_zeros(stride + self.offset).as_strided(values.shape, strides, self.offset).copy_(values)
        if self.storage == "expanded":
            tensor = tensor[:1].expand(values.shape)
        if self.storage == "lazy":
            source, tensor = tensor, torch._lazy_clone(tensor)
            tensor.lazy_source = source
        return tensor.requires_grad_(self.needs_gradient)


@dataclass
class Model:
    """Each step takes the last result and the list of all the model's tensors. The first of those is the input."""

    rng: random.Random
    dtype: torch.dtype
    is_training: bool
    flaw: str
    is_dynamic: bool
    is_autocast: bool = False
    has_convolution: bool = False
    forms: list = field(default_factory=list)
    steps: list = field(default_factory=list)

    def form(self, lengths, is_statistic=False):
        rng, order = self.rng, list(range(len(lengths)))
        values = torch.rand(lengths) + 0.5 if is_statistic or len(lengths) == 1 else torch.randn(lengths)
        order = rng.choice([order, order, [*order[:1], *order[2:], *order[1:2]], rng.sample(order, len(order))])
        storage = rng.choice(["own"] * 5 + ["lazy"] + ([] if is_statistic else ["expanded"]))
        needs_gradient = self.is_training and not is_statistic and rng.random() < 0.85
        gaps = rng.choice([1] * 7 + [2]), rng.choice([0] * 7 + [1])
        return Form(values.to(self.dtype), order, *gaps, storage, needs_gradient)

    def tensor(self, lengths, is_statistic=False, optional=False):
        """Returns what picks it from the list. It may be one that the model has already."""
        if optional and self.rng.random() < 0.3:
            return lambda _: None
        same = [at for at, each in enumerate(self.forms) if each.values.shape == tuple(lengths) and len(lengths) > 1]
        if same and self.rng.random() < 0.5:
            return lambda tensors: tensors[same[0]]
        self.forms.append(self.form(lengths, is_statistic))
        index = len(self.forms) - 1
        return lambda tensors: tensors[index]

    def function(self):
        steps, is_autocast = list(self.steps), self.is_autocast

        def run(*tensors):
            y = tensors[0]
            with torch.autocast(y.device.type, torch.bfloat16, enabled=is_autocast):
                for each in steps:
                    y = each(y, tensors)
            return y

        return run

    def lengths(self):
        return list(self.function()(*(each.values.float().clone() for each in self.forms)).shape)


def add_convolution(model, lengths):
    rng, axes, channels = model.rng, len(lengths) - 2, lengths[1]
    groups, transposed = rng.choice([1, 1, channels]), rng.random() < 0.25
    outputs = groups * rng.choice([1, 4] if groups == 1 else [1, 2])
    taps, strides, dilations = ([rng.choice(among) for _ in range(axes)] for among in ([1, 2, 3], [1, 1, 2], [1, 1, 2]))
    if model.flaw == "value":  # no padding, since some of PyTorch's kernels multiply an infinity with its zeros
        taps, dilations = list(map(min, taps, lengths[2:])), [1] * axes
    reaches = [dilation * (count - 1) for count, dilation in zip(taps, dilations, strict=True)]
    pads = [reach // 2 if transposed else (reach + 1) // 2 for reach in reaches]
    pads = [0] * axes if model.flaw == "value" else pads
    extra = [rng.randrange(stride) if transposed else 0 for stride in strides]
    w = model.tensor([channels, outputs // groups, *taps] if transposed else [outputs, channels // groups, *taps])
    bias, options = model.tensor([outputs], optional=True), (strides, pads, dilations, transposed, extra, groups)
    model.has_convolution = True
    model.steps.append(lambda y, tensors: torch.convolution(y, w(tensors), bias(tensors), *options))


def add_batch_norm(model, lengths, training=True):
    training &= math.prod(lengths) > 2 * lengths[1]
    has_running = not training or model.rng.random() < 0.7
    running = [model.tensor(lengths[1:2], is_statistic=True) if has_running else lambda _: None for _ in range(2)]
    vectors = [*running, *(model.tensor(lengths[1:2], optional=True) for _ in range(2))]
    scalars = (training, model.rng.choice([0.0, 0.1, 1.0]), model.rng.choice([1e-5, 0.1]))
    model.steps.append(lambda y, tensors: functional.batch_norm(y, *[each(tensors) for each in vectors], *scalars))


def add_group_norm(model, lengths):
    if math.prod(lengths[2:]) < 3:
        return add_batch_norm(model, lengths)
    scale, bias = (model.tensor(lengths[1:2], optional=True) for _ in range(2))
    groups, epsilon = model.rng.choice([None, 1, lengths[1]]), model.rng.choice([1e-5, 0.1])
    norm = partial(functional.group_norm, num_groups=groups) if groups else functional.instance_norm
    model.steps.append(lambda y, tensors: norm(y, weight=scale(tensors), bias=bias(tensors), eps=epsilon))


def add_term(model, lengths, combine, per_channel):
    term = model.tensor([lengths[1], *[1] * (len(lengths) - 2)] if per_channel else lengths)
    model.steps.append(lambda y, tensors: combine(y, term(tensors)))


def add_activation(model, _):
    # At a kink, one rounding in 16 bits changes a gradient by its own size.
    is_exact = (model.dtype == torch.float32 and not model.is_autocast) or not model.is_training
    activation = model.rng.choice(SMOOTH + KINKED if is_exact else SMOOTH)
    model.steps.append(lambda y, _: activation(y))


FOLLOWERS = [
    (0.2, partial(add_term, combine=torch.add, per_channel=True)),
    (0.2, partial(add_term, combine=torch.mul, per_channel=True)),
    (0.3, partial(add_batch_norm, training=False)),
    (0.3, partial(add_term, combine=torch.add, per_channel=False)),
    (0.7, add_activation),
]


def draw_model(rng, is_autocast=False):
    dtype = torch.float32 if is_autocast else rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    model = Model(rng, dtype, is_training=rng.random() < 0.5, flaw=rng.choice(FLAWS), is_dynamic=rng.random() < 0.25)
    model.is_autocast = is_autocast
    image = [rng.choice([1, 4, 5]) for _ in range(rng.choice([1, 2, 2, 3]))]
    model.tensor([rng.choice([1, 2, 3]), rng.choice([1, 4, 4]), *image])
    for _ in range(rng.choice([1, 2, 3])):
        rng.choice([add_convolution] * 3 + [add_batch_norm, add_group_norm])(model, model.lengths())
        for chance, add in FOLLOWERS:
            if rng.random() < chance:
                add(model, model.lengths())
    return model


def draw_autocast_model(rng):
    return draw_model(rng, is_autocast=True)


def add_factor(model, _):
    number, combine = model.rng.choice([0.2, -3, 1]), model.rng.choice([torch.mul, torch.div])
    model.steps.append(lambda y, _: combine(y, number))


def add_gate(model, lengths):
    """From the image's own means, or given."""
    gate, axes = model.tensor([*lengths[:2], *[1] * (len(lengths) - 2)]), tuple(range(2, len(lengths)))
    is_squeezed = model.rng.random() < 0.5
    model.steps.append(lambda y, tensors: y * (y.mean(axes, keepdim=True).sigmoid() if is_squeezed else gate(tensors)))


def add_padding(model, lengths):
    amounts = [model.rng.choice([0, 0, 1, 2]) for _ in range(2 * (len(lengths) - 2))]
    if model.flaw != "value":  # as for a convolution's own
        model.steps.append(lambda y, _: functional.pad(y, amounts))


def add_gated_activation(model, lengths, axis=1):
    activation, order = model.rng.choice(SMOOTH), model.rng.choice([1, -1])

    def gated(y, _):
        plain, gate = y.chunk(2, axis)[::order]
        return plain * activation(gate)

    if lengths[axis] % 2 == 0:
        model.steps.append(gated)


def add_pooling(model, lengths):
    kind = model.rng.choice(["avg"] if model.is_training else ["max", "max", "avg"])  # a tie may go either way
    pool, ceil_mode = getattr(functional, f"{kind}_pool{len(lengths) - 2}d"), model.rng.random() < 0.5
    options = model.rng.choice([(2, 2, 0), (3, 1, 1), (3, 2, 1)])
    if min(lengths[2:]) >= 3 and (kind, len(lengths)) != ("avg", 5):  # the cpu has no such kernel for 16 bits
        model.steps.append(lambda y, _: pool(y, *options, ceil_mode=ceil_mode))


def add_concatenations(model, lengths):
    """Layers that each read what has been joined so far, or else the block's input."""
    rng, ones = model.rng, [1] * (len(lengths) - 2)
    axis, grows, is_nested = rng.choice([1, 1, 1, 0, 2]), rng.random() < 0.5, rng.random() < 0.5
    channels = [lengths[1], *(rng.choice([4, 8]) if axis == 1 else lengths[1] for _ in range(rng.choice([2, 3])))]
    grows &= axis == 1
    weights = [
        model.tensor([k, sum(channels[:at]) if grows else lengths[1], *ones]) for at, k in enumerate(channels) if at
    ]
    before = [rng.choice([functional.silu, torch.clone]) for _ in weights]
    options, reads_a_part = (ones, [0] * len(ones), ones, False, [0] * len(ones), 1), rng.random() < 0.3

    def block(x, tensors):
        parts = [x]
        for w, first in zip(weights, before, strict=True):
            joined = torch.cat(parts, axis) if grows else x
            y = torch.convolution(first(joined), w(tensors), None, *options)
            parts = [joined, y] if grows and is_nested else [*parts, y]
        return torch.cat(parts, axis) + y.mean() if reads_a_part else torch.cat(parts, axis)

    model.has_convolution = True
    model.steps.append(block)


LOADS = [
    (0.3, partial(add_batch_norm, training=False)),
    (0.15, partial(add_term, combine=torch.mul, per_channel=True)),
    (0.25, add_gate),
    (0.4, add_activation),
    (0.3, add_padding),
]
STORES = [*FOLLOWERS, (0.3, add_factor), (0.2, add_gated_activation)]
READERS = [add_batch_norm, add_group_norm, add_pooling, add_concatenations, add_concatenations]


def draw_fused_model(rng):
    """Steps before and after its convolutions in any order, and the layers that read those."""
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    model = Model(rng, dtype, is_training=rng.random() < 0.25, flaw=rng.choice(FLAWS), is_dynamic=rng.random() < 0.15)
    model.tensor(
        [rng.choice([1, 2]), rng.choice([4, 8]), *(rng.choice([3, 4]) for _ in range(rng.choice([1, 2, 2, 3])))]
    )
    for _ in range(rng.choice([1, 2])):
        layers = [(1.0, add_convolution), *rng.sample(STORES, 4), (0.8, rng.choice(READERS))]
        for chance, add in [*LOADS, *layers]:
            if rng.random() < chance:
                add(model, model.lengths())
    return model


def add_skipped_convolution(model, lengths):
    w, ones = model.tensor([lengths[1], lengths[1], *[1] * (len(lengths) - 2)]), [1] * (len(lengths) - 2)
    options = (ones, [0] * len(ones), ones, False, [0] * len(ones), 1)
    model.has_convolution = True
    model.steps.append(lambda y, tensors: torch.convolution(y, w(tensors), None, *options).sin() + y)


def draw_block_model(rng):
    """Convolutions in training, after the norms, sums and activations whose gradients they can take in."""
    model = Model(rng, torch.float32, is_training=True, flaw=rng.choice(FLAWS), is_dynamic=rng.random() < 0.1)
    model.tensor([rng.choice([1, 2]), 4, *(rng.choice([3, 4]) for _ in range(rng.choice([1, 2, 2, 3])))])
    for _ in range(rng.choice([1, 2])):
        for chance, add in [(0.8, add_batch_norm), (0.4, partial(add_term, combine=torch.add, per_channel=False))]:
            if rng.random() < chance:
                add(model, model.lengths())
        activation = rng.choice([*KINKED, torch.relu, functional.leaky_relu, torch.clone])
        model.steps.append(lambda y, _, activation=activation: activation(y.clone()))
        rng.choice([add_convolution, add_skipped_convolution])(model, model.lengths())
    return model


def add_linear(model, lengths):
    outputs = model.rng.choice([1, 4, 8, lengths[-1]])
    if model.rng.random() < 0.2:
        transposed = model.tensor([lengths[-1], outputs])
        model.steps.append(lambda y, tensors: y @ transposed(tensors))
    else:
        w, bias = model.tensor([outputs, lengths[-1]]), model.tensor([outputs], optional=True)
        model.steps.append(lambda y, tensors: functional.linear(y, w(tensors), bias(tensors)))


def add_bias(model, lengths):
    bias = model.tensor(lengths[-1:])
    model.steps.append(lambda y, tensors: y + bias(tensors))


def add_view(model, lengths):
    shape = model.rng.choice([[-1, lengths[-1]], [1, *lengths], [-1, 1], lengths[::-1]])
    model.steps.append(lambda y, _: y.reshape(shape))


LINEAR_FOLLOWERS = [
    (0.15, add_view),
    (0.25, add_bias),
    (0.5, partial(add_term, combine=torch.add, per_channel=False)),
    (0.7, add_activation),
    (0.15, add_factor),
    (0.2, partial(add_gated_activation, axis=-1)),
]


def draw_linear_model(rng):
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    model = Model(rng, dtype, is_training=rng.random() < 0.4, flaw=rng.choice(FLAWS), is_dynamic=rng.random() < 0.25)
    model.tensor([*(rng.choice([1, 2, 3]) for _ in range(rng.choice([0, 1, 2, 2, 3]))), rng.choice([1, 5, 8, 8])])
    for _ in range(rng.choice([1, 2, 3])):
        add_linear(model, model.lengths())
        for chance, add in LINEAR_FOLLOWERS:
            if rng.random() < chance:
                add(model, model.lengths())
    return model


def spoil(model, dy):
    """Gives one tensor a value that is not finite, or a wrong length or type."""
    rng, kind = model.rng, model.flaw
    form = rng.choice([model.forms[0], dy, rng.choice(model.forms)] if kind == "value" else model.forms)
    if kind == "value":
        form.values.view(-1)[rng.randrange(form.values.numel())] = rng.choice([math.inf, -math.inf, math.nan])
    elif kind == "length":
        form.values = torch.cat([form.values, form.values], rng.randrange(form.values.dim()))
    elif kind == "type":
        form.values = form.values.to(torch.bfloat16 if model.dtype == torch.float32 else torch.float32)


def outcome(function, model, dy, dtype=None):
    """By name, the result, the gradients and the tensors as they are afterwards. None after an error."""
    tensors = [form.build(dtype) for form in model.forms]
    if model.is_dynamic:
        torch._dynamo.maybe_mark_dynamic(tensors[0], [0, tensors[0].dim() - 1])
    try:
        seen = {"y": (y := function(*tensors))}
        if y.requires_grad and y.shape == dy.values.shape:
            y.backward(dy.build(y.dtype).detach())
    except (RuntimeError, ValueError):
        return None
    for index, tensor in enumerate(tensors):
        seen[f"tensor {index}"] = tensor
        if tensor.grad is not None:
            seen[f"gradient {index}"] = tensor.grad
        if hasattr(tensor, "lazy_source"):
            seen[f"source of tensor {index}"] = tensor.lazy_source
    return {name: tensor.detach() for name, tensor in seen.items()}


def form_of(tensor):
    return tensor.dtype, tensor.shape, tensor.stride()


def are_close(got, expected, exact, precision):
    """The same NaNs and infinities, and elsewhere an error that is not much above that of `expected`."""
    finite = expected.isfinite()
    if not torch.equal(got.isfinite(), finite) or not torch.allclose(got[~finite], expected[~finite], equal_nan=True):
        return False
    got, expected, exact = (each[finite & exact.isfinite()].double() for each in (got, expected, exact))
    allowed = 4 * (expected - exact).norm() + precision * (exact.norm() + math.sqrt(exact.numel()))
    return (got - exact).norm() <= allowed


DRAWS = {draw_model: SEEDS, draw_autocast_model: AUTOCAST_SEEDS, draw_linear_model: LINEAR_SEEDS}
DRAWS |= {draw_fused_model: FUSED_SEEDS, draw_block_model: BLOCK_SEEDS}


@pytest.mark.parametrize(("draw", "seed"), [(draw, seed) for draw, seeds in DRAWS.items() for seed in seeds])
def test_a_random_model_behaves_as_in_pytorch(draw, seed, recwarn, monkeypatch):
    if draw in (draw_fused_model, draw_block_model):
        monkeypatch.setattr("hipfind.torch.compiled.fusions.LEAST_STATISTICS_BYTES", 0)
    torch.manual_seed(seed)
    model = draw(random.Random(seed))
    dy, function = model.form(model.lengths()), model.function()
    spoil(model, dy)
    eager, exact = outcome(function, model, dy), outcome(function, model, dy, torch.float64)
    got = outcome(torch.compile(function, backend="hipfind", dynamic=False, fullgraph=True), model, dy)
    inductor = cache(lambda: outcome(torch.compile(function, dynamic=False, fullgraph=True), model, dy))

    def traced():
        with FakeTensorMode(allow_non_fake_inputs=True):
            return outcome(function, model, dy)

    assert not [each.message for each in recwarn if "hipfind" in str(each.message)]
    if got is None or eager is None:
        assert (got is None) == (eager is None) or (got is None) == (inductor() is None)
        return
    assert got.keys() == eager.keys()
    if model.has_convolution and model.flaw in ("none", "value"):
        assert any(row.calls for row in hipfind.torch.report().rows)
    precision = max(PRECISION[torch.bfloat16 if model.is_autocast else form.values.dtype] for form in model.forms)
    for name, tensor in got.items():
        assert any(form_of(tensor) == form_of(theirs()[name]) for theirs in (lambda: eager, inductor, traced)), name
        if name.startswith("tensor") and not tensor.isfinite().all():
            # A running mean over an infinity is NaN by Welford's method, and infinite by a plain sum.
            assert torch.equal(tensor.isfinite(), eager[name].isfinite()), name
            tensor = torch.where(tensor.isfinite(), tensor, eager[name])
        is_close = partial(are_close, tensor, exact=exact[name], precision=precision)
        assert is_close(eager[name]) or is_close(inductor()[name]), name
