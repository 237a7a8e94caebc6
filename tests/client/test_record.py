"""A recorded workload holds exactly the model's operations, in a spelling that the service reads."""

from collections import Counter
from importlib.util import find_spec

import pytest

from hipfind.solvers.parse import parse_problem
from support.tools import require

require(find_spec("torch"), "needs PyTorch")

import torch  # noqa: E402
from torch import nn  # noqa: E402

from hipfind.client.record import LeftOutWarning, Recorder, record_fused_workload, record_workload  # noqa: E402


def small_network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=1, groups=2),
        nn.Conv2d(8, 8, 3, padding=1, groups=2),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d(1),
    )


def problems_of(workload):
    return [parse_problem(line) for line in workload.splitlines()]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_one_pass_gives_every_direction_with_its_call_count(device):
    problems = problems_of(record_workload(small_network().to(device), torch.rand(2, 3, 16, 20, device=device)))

    assert Counter((problem.operation, problem.direction) for problem in problems) == {
        ("conv", "forward"): 3,
        ("conv", "backward_data"): 2,
        ("conv", "backward_weights"): 3,
        ("batchnorm", "training"): 1,
        ("batchnorm", "backward"): 1,
        ("pooling", "forward"): 2,
        ("pooling", "backward"): 2,
    }
    assert problems[0] == parse_problem("conv -n 2 -c 3 -H 16 -W 20 -k 8 -y 3 -x 3 -p 1 -q 1 -u 2 -v 2 -F 1")
    assert problems.count(parse_problem("conv -n 2 -c 8 -H 4 -W 5 -k 8 -y 3 -x 3 -p 1 -q 1 -g 2 -F 4")) == 2


def test_recording_leaves_the_model_as_it_was():
    model = small_network()
    record_workload(model, torch.rand(2, 3, 16, 20))
    assert not model[1].running_mean.any()
    assert all(parameter.grad is None for parameter in model.parameters())


def test_layout_and_autocast_reach_the_problems():
    model = small_network().to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        first, *_ = problems_of(record_workload(model, torch.rand(2, 3, 16, 20).to(memory_format=torch.channels_last)))
    assert (first.dtype, first.layouts) == ("bf16", ("NHWC",) * 3)


@pytest.mark.parametrize("changed", ["weights", "input", "both"])
@pytest.mark.parametrize("record", [record_workload, record_fused_workload])
def test_the_meta_device_carries_channels_last_through_every_layer(changed, record):
    def recorded(device):
        model = nn.Sequential(*small_network()[:-1], nn.ReLU(), nn.Upsample((4, 6)), nn.ConvTranspose2d(8, 4, 2, 2))
        model, x = model.to(device), torch.rand(2, 3, 16, 20, device=device)
        model = model if changed == "input" else model.to(memory_format=torch.channels_last)
        return problems_of(record(model, x if changed == "weights" else x.to(memory_format=torch.channels_last)))

    problems = recorded("meta")
    assert all(":NHWC:" in problem.network_config for problem in problems)
    assert problems == recorded("cpu")


def test_inference_mode_records_the_same_as_no_grad():
    model, x = small_network().eval(), torch.rand(2, 3, 16, 20)
    with torch.no_grad():
        expected = record_workload(model, x)
    with torch.inference_mode():
        assert record_workload(model, x) == expected
    assert problems_of(expected)[1].direction == "inference"


def test_one_dimensional_and_transposed_convolutions_are_recorded():
    with Recorder() as recorder:
        nn.Conv1d(2, 4, 5)(torch.rand(1, 2, 9))
        nn.ConvTranspose2d(2, 4, 3, stride=2, output_padding=1)(torch.rand(1, 2, 3, 4))
    flat, transposed = problems_of(recorder.workload)
    assert flat.y.lengths == (1, 4, 1, 5)
    assert (transposed.transposed, transposed.output_pads) == (True, (1, 1))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_bias_and_a_group_norm_are_recorded_in_the_layout_of_their_input(device):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8)).to(device, memory_format=torch.channels_last)
    x = torch.rand(2, 4, 6, 9, device=device).to(memory_format=torch.channels_last)
    conv, norm, backward, weights = problems_of(record_workload(model, x))
    assert (conv.bias, conv.layouts, weights.layouts[1]) == (True, ("NHWC",) * 3, "NHWC")
    assert [(each.operation, each.direction, each.groups) for each in (norm, backward)] == [
        ("groupnorm", "forward", 2),
        ("groupnorm", "backward", 2),
    ]


def test_fused_recording_joins_the_steps_that_nothing_else_reads():
    from support.torch_models import Decoder, Residual, image

    with torch.no_grad():
        stem, body, pooling = problems_of(record_fused_workload(Residual().eval(), image()))
    assert [[step.spelling[0] for step in each.stores] for each in (stem, body)] == [
        ["batchnorm", "relu"],
        ["bias", "batchnorm", "residual", "relu"],
    ]
    assert (pooling.mode, pooling.index_type) == ("max", None)
    norms = [each for each in problems_of(record_fused_workload(Decoder(), image())) if each.operation == "groupnorm"]
    assert [(each.direction, each.activation) for each in norms] == [("forward", "silu"), ("backward", "silu")]


def test_what_is_left_out_is_listed_with_the_reason():
    model = nn.Sequential(nn.MaxPool2d(2, dilation=2), nn.FractionalMaxPool2d(2, 3), nn.AdaptiveMaxPool2d(2))
    with pytest.warns(LeftOutWarning, match="dilated.*fractional_max_pool2d: hipfind has no such operation"):
        assert record_workload(model, torch.rand(1, 2, 12, 12)) == ""
