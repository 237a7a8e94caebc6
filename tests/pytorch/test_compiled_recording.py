"""A recorded workload names exactly the problems that then run, as often as they run."""

from collections import Counter
from contextlib import nullcontext

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import hipfind.torch  # noqa: E402
from hipfind.client.record import Recorder, record_fused_workload, record_workload  # noqa: E402
from hipfind.solvers.parse import parse_problem  # noqa: E402
from support.rocm_torch import rocm_torch  # noqa: E402
from support.torch_models import Decoder, Residual, image  # noqa: E402

pytestmark = pytest.mark.usefixtures("unmeasured", "no_compiled_graphs")


def recorded(workload):
    return Counter(parse_problem(line).network_config for line in workload.splitlines())


def problems_run():
    return Counter({row.network_config: row.calls for row in hipfind.torch.report().rows})


def one_pass(model, x):
    y = model(x)
    if y.requires_grad:
        y.backward(torch.ones_like(y))


class Broken(nn.Sequential):
    """Its last convolution is alone in a graph, and so stays channels first."""

    def __init__(self):
        super().__init__(Decoder(), nn.InstanceNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1))

    def forward(self, x):
        y = self[2](self[1](self[0](x)))
        torch._dynamo.graph_break()
        return self[3](y)


@torch.no_grad()
def test_the_fused_workload_follows_the_back_ends_graphs_and_layouts():
    model, x = Broken().bfloat16(), image().bfloat16()
    workload = record_fused_workload(model, x)
    assert not problems_run()
    torch.compile(model, backend="hipfind")(x)
    assert recorded(workload) == problems_run()
    assert len(workload.splitlines()) == 5


@pytest.mark.parametrize("build", [nullcontext, rocm_torch])
def test_a_fused_training_step_is_recorded_alike_in_both_ways(build):
    model, x = nn.Sequential(Residual(), nn.GroupNorm(2, 8), nn.SiLU()), image().requires_grad_()
    with build():
        workload = record_fused_workload(model, x)
        with Recorder(fused=True) as recorder:
            one_pass(model, x)
        one_pass(torch.compile(model, backend="hipfind"), x)
    assert recorded(workload) == recorded(recorder.workload) == problems_run()


def test_an_instance_norm_in_training_is_recorded_alike_in_both_ways():
    model = nn.Sequential(nn.InstanceNorm2d(4, affine=True), nn.ReLU()).bfloat16()
    x = image().bfloat16().requires_grad_()
    with Recorder(fused=True) as recorder:
        one_pass(model, x)
    workload = recorded(record_fused_workload(model, x))
    assert recorded(recorder.workload) == workload
    assert [(each.operation, each.activation) for each in map(parse_problem, workload)] == [("groupnorm", "relu")] * 2


@torch.no_grad()
def test_the_meta_device_gives_the_same_fused_workload():
    model = nn.Sequential(Residual(), nn.InstanceNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1)).bfloat16().eval()
    expected = recorded(record_fused_workload(model, image().bfloat16()))
    assert recorded(record_fused_workload(model.to("meta"), image().bfloat16().to("meta"))) == expected
    assert [parse_problem(each).operation for each in expected] == ["conv", "conv", "pooling", "groupnorm", "conv"]


def test_recording_uses_up_none_of_dynamos_recompiles():
    model = nn.Conv2d(4, 8, 3).requires_grad_(False)
    with torch._dynamo.config.patch(recompile_limit=1):
        assert all(record_fused_workload(model, image(batch, 4, 6, 10)) for batch in (1, 2, 3))


@pytest.mark.parametrize("build", [nullcontext, rocm_torch])
def test_the_plain_workload_is_what_eager_mode_runs(build):
    model = nn.Sequential(Residual(), nn.GroupNorm(2, 8, affine=False), nn.InstanceNorm2d(8), nn.AdaptiveAvgPool2d(1))
    x = image().to(memory_format=torch.channels_last).requires_grad_()
    with build():
        workload = record_workload(model, x)
        with hipfind.torch.enable():
            one_pass(model, x)
    assert recorded(workload) == problems_run()
    assert len(workload.splitlines()) == 16
