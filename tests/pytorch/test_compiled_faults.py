"""What Inductor compiles, the back end compiles, and it leaves nothing harmful in Inductor's cache."""

import logging
import warnings

import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

import hipfind.torch  # noqa: E402
from support.compiling import closed_port, compiled  # noqa: E402
from support.tools import thorough  # noqa: E402
from support.torch_models import assert_same, image, ran  # noqa: E402

pytestmark = pytest.mark.usefixtures("unmeasured", "no_compiled_graphs")


@pytest.fixture
def inductor_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    return tmp_path / "inductor"


def layer(x, w):
    return functional.conv2d(x, w)


@pytest.mark.filterwarnings("error:hipfind")
def test_every_option_of_a_convolution_may_be_symbolic():
    def layers(x, w, depthwise, rate, extra):
        y = functional.conv2d(x, w, stride=rate, padding=rate, dilation=rate)
        y = functional.conv_transpose2d(y, w, stride=4, output_padding=extra)
        return functional.conv2d(y, depthwise, groups=y.shape[1])

    fast, weights = compiled(layers, dynamic=True), [image(4, 4, 3, 3), image(4, 1, 3, 3)]
    for rate, extra in ((2, 2), (2, 3)):
        leaves = [each.requires_grad_() for each in (image(), *weights)]
        got, expected = (run(*leaves, rate, extra) for run in (fast, layers))
        assert_same(*([y, *torch.autograd.grad(y, leaves, expected.detach().sin())] for y in (got, expected)))
    assert {each.output_pads for each in ran() if each.transposed} == {(2, 2), (3, 3)}


@thorough
@pytest.mark.filterwarnings("error:hipfind")
def test_the_scalars_of_norms_and_activations_may_change_between_calls():
    def layers(x, mean, variance, epsilon, momentum, slope, bound, groups):
        y = functional.leaky_relu(functional.batch_norm(x, mean, variance, None, None, True, momentum, epsilon), slope)
        y = functional.hardtanh(functional.group_norm(y, groups, eps=epsilon), 0, bound)
        return functional.leaky_relu(functional.instance_norm(y, eps=epsilon), bound)

    fast, x = compiled(layers, dynamic=True), image()
    for scalars in ((0.1, 0.3, 0.2, 6, 2), (0.01, 0.6, 0.4, 2, 4)):
        ours, theirs = ([torch.zeros(4), torch.ones(4)] for _ in range(2))
        assert_same([fast(x, *ours, *scalars), ours], [layers(x, *theirs, *scalars), theirs])
    assert {each.operation for each in ran()} == {"batchnorm", "groupnorm"}


@pytest.mark.usefixtures("inductor_cache")
def test_a_fault_in_a_pass_costs_one_warning_and_is_not_cached(monkeypatch):
    def broken(*_, **_options):
        raise ZeroDivisionError("after half of the rewriting")

    x, w = image(), image(8, 4, 3, 3)
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        patch.setattr("hipfind.torch.compiled.layouts.propagate", broken)
        for given in (x, x.bfloat16()):
            assert_same(compiled(layer)(given, w.to(given.dtype)), layer(given, w.to(given.dtype)), 3e-2)
    (warning,) = (str(each.message) for each in caught if each.category is RuntimeWarning)
    assert "leaves it to Inductor" in warning
    assert "after half of the rewriting" in warning
    assert not ran()

    torch._dynamo.reset()
    assert_same(compiled(layer)(x, w), layer(x, w))
    assert len(ran()) == 1


def test_an_error_that_inductor_has_too_is_raised():
    def users_pass(_):
        raise ZeroDivisionError("the user's own")

    with pytest.raises(Exception, match="the user's own"):
        compiled(layer, options={"joint_custom_pre_pass": users_pass})(image(), image(8, 4, 3, 3))


@pytest.mark.filterwarnings("ignore:hipfind cannot use")
@pytest.mark.parametrize(("setting", "scheme"), [("db", "postgresql"), ("url", "http")])
def test_inductors_cache_and_logs_get_no_password_or_path(inductor_cache, caplog, setting, scheme):
    log = logging.getLogger("torch._inductor.codecache")
    log.addHandler(caplog.handler)
    place = f"{scheme}://someone:hunter2@127.0.0.1:{closed_port()}/private_place"
    try:
        with caplog.at_level("DEBUG", log.name), hipfind.torch.enable(**{setting: place}):
            compiled(layer)(image(), image(8, 4, 3, 3))
    finally:
        log.removeHandler(caplog.handler)
    files = [path.read_bytes() for path in inductor_cache.rglob("*") if path.is_file()]
    assert any(b"joint_custom_pre_pass" in text for text in files)
    assert "joint_custom_pre_pass" in caplog.text
    assert not [text for text in (*files, caplog.text.encode()) if b"hunter2" in text or b"private_place" in text]


@pytest.mark.usefixtures("inductor_cache")
def test_a_fault_while_the_backward_graph_is_compiled_costs_one_warning(monkeypatch):
    def broken(graph, _):
        graph.output_node().args = ((None,) * len(graph.output_node().args[0]),)
        raise ZeroDivisionError("after half of the joining")

    leaves = [each.requires_grad_() for each in (image(), image(8, 4, 3, 3))]
    got, expected = compiled(layer)(*leaves), layer(*leaves)
    monkeypatch.setattr("hipfind.torch.compiled.rewriting.join_layers", broken)
    with pytest.warns(RuntimeWarning, match="calls them one by one .*after half of the joining"):
        gradients = torch.autograd.grad(got, leaves, expected.detach().sin())
    assert_same(gradients, torch.autograd.grad(expected, leaves, expected.detach().sin()))
    assert len(ran()) == 3
