"""Every operator that eager mode takes behaves as PyTorch's: values, strides, side effects and errors."""

import pytest

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

import hipfind.torch  # noqa: E402
from hipfind.solvers.parse import parse_problem  # noqa: E402
from hipfind.solvers.problem import ProblemError  # noqa: E402
from hipfind.torch.operations import EAGER_BINDINGS  # noqa: E402
from hipfind.torch.operations.forms import NoProblemError  # noqa: E402
from support.tools import THOROUGH  # noqa: E402
from support.torch_calls import KINDS, Layer  # noqa: E402
from support.torch_models import assert_same, kinds  # noqa: E402

BINDINGS = {binding.name: binding for binding in EAGER_BINDINGS}


@pytest.fixture(autouse=True)
def small_reductions_too(monkeypatch):
    monkeypatch.setattr("hipfind.torch.operations.reductions.LEAST_ELEMENTS", 0)


class Foretelling(TorchDispatchMode):
    """Holds what each binding says of a call against what PyTorch then does. It needs no kernel."""

    def __init__(self):
        super().__init__()
        self.checked, self.faults = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        call, kwargs = None, kwargs or {}
        if binding := BINDINGS.get(op.name()):
            rest = op._schema.arguments[len(args) :]
            arguments = [*args, *(kwargs.get(each.name, each.default_value) for each in rest)]
            try:
                call = binding.read(arguments, binding.forms(arguments), args[0].is_cuda, False)
                call = None if any(parse_problem(part.to_json()).unsupported() for part in call.parts) else call
            except (NoProblemError, ProblemError, RuntimeError):
                call = None
            given = [(tuple(it.shape), it.stride()) if torch.is_tensor(it) else it for it in arguments]
        try:
            results = op(*args, **kwargs)
        except (RuntimeError, ValueError, IndexError) as error:
            if call and not isinstance(error, NotImplementedError):
                self.faults.append(f"{op} takes {given}, which PyTorch refuses: {error}")
            raise
        for form, result in zip(call.results, tree_leaves(results), strict=True) if call else ():
            self.checked += 1
            if (
                form
                and form.elements
                and (form.lengths, form.strides, form.dtype) != (result.shape, result.stride(), result.dtype)
            ):
                self.faults.append(f"{op} of {given} gives {result.stride()} in {result.dtype}, and not {form}")
        return results


def test_the_bindings_foretell_pytorchs_strides_types_and_errors():
    with hipfind.torch.enable():  # until then, an RMS norm on the cpu is taken apart before it can be seen
        pass
    with Foretelling() as foretelling:
        for seed in range(20_000 if THOROUGH else 2500):
            Layer(seed, KINDS, (torch.float32, torch.float32, torch.bfloat16, torch.float16)).outcome(2 * seed)
    if faults := foretelling.faults:
        pytest.fail(f"{len(faults)} faults, such as\n" + "\n".join(faults[:: len(faults) // 16 + 1]), pytrace=False)
    assert foretelling.checked > 2000


def test_on_a_gpu_a_group_norm_of_channels_last_gives_channels_first():
    """Which layout reaches the operator depends on PyTorch's release."""
    foretold = []

    class OnAGpu(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if binding := BINDINGS.get(operator.name()):
                foretold.append(binding.read(args, binding.forms(args), True, False).results[0].strides)
            return operator(*args, **(kwargs or {}))

    with torch._subclasses.FakeTensorMode(), OnAGpu():
        y = torch.group_norm(torch.empty_strided((2, 4, 3, 5), (60, 1, 20, 4), device="cuda"), 2)
    assert foretold == [y.stride()] == [(60, 15, 5, 1)]


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("kind", dict.fromkeys(KINDS))
def test_a_random_layer_behaves_as_in_pytorch_in_python_and_then_in_the_dispatcher(kind):
    """The first call of a layer goes through Python. The later ones, mostly of new sizes, follow its recipe."""
    layers = [Layer(seed, [kind], [torch.float32]) for seed in range(60 if THOROUGH else 10)]
    calls = [(layer, size) for layer in layers for size in (0, 0, 1, 2, 3)]
    expected = [layer.outcome(size) for layer, size in calls]
    with hipfind.torch.enable():
        for (layer, size), theirs in zip(calls, expected, strict=True):
            ours = layer.outcome(size)
            try:
                assert ours == theirs if isinstance(theirs, str) else assert_same(ours, theirs, 1e-3) is None
            except AssertionError as error:
                error.add_note(f"at size {size} of {layer}")
                raise
    assert kinds()
    if operation := {"layer_norm": "layernorm", "rms_norm": "rmsnorm", "adaptive_pool": "pooling"}.get(kind):
        assert kinds() >= {(operation, "forward"), (operation, "backward")}


@pytest.mark.usefixtures("unmeasured")
def test_an_instance_norm_of_one_channel_is_right_where_the_batch_is_the_gradients_inner_axis():
    """PyTorch 2.13's cpu kernel is not, so it gets the same values in a contiguous tensor."""
    x, dy = torch.randn(2, 1, 3, 3, requires_grad=True), torch.randn(1, 3, 3, 2).permute(3, 0, 1, 2)
    expected = torch.autograd.grad(torch.nn.functional.instance_norm(x), x, dy.contiguous())
    with hipfind.torch.enable():
        assert_same(torch.autograd.grad(torch.nn.functional.instance_norm(x), x, dy), expected, 1e-3)
    assert ("batchnorm", "backward") in kinds()


@pytest.mark.usefixtures("unmeasured")
def test_only_a_write_ends_the_sharing_of_a_lazily_copied_tensor():
    with hipfind.torch.enable():
        for _ in range(3):
            originals = [torch.randn(2, 4, 6), torch.zeros(4), torch.ones(4)]
            x, mean, variance = (each._lazy_clone() for each in originals)
            torch.nn.functional.batch_norm(x, mean, variance, training=True)
            assert torch._C._is_cow_tensor(x)
            assert mean.any()
            assert not originals[1].any()
    assert kinds() == {("batchnorm", "training")}
