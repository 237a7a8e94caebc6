"""Eager mode under the stand-in for ROCm's PyTorch: its flags, its layouts and its operators."""

import pytest

torch = pytest.importorskip("torch")

import hipfind.torch  # noqa: E402
from support.rocm_torch import rocm_torch  # noqa: E402
from support.torch_models import Residual, assert_same, image, kinds, ran, step  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("unmeasured"),
    pytest.mark.skipif(torch.cuda.device_count() > 0, reason="the stand-in is for the cpu"),
]
W = torch.linspace(-1, 1, 8 * 4 * 9).view(8, 4, 3, 3)


@pytest.mark.parametrize(("tf32", "is_allowed"), [(None, False), (False, False), (True, True)])
def test_tf32_is_used_only_when_asked_for(tf32, is_allowed):
    from hipfind.torch.operations.flags import Flags
    from hipfind.torch.settings import TorchSettings

    with rocm_torch():
        assert Flags.now().allows_tf32(TorchSettings.read(tf32=tf32), is_gpu=True) == is_allowed


@pytest.mark.parametrize("suggest_nhwc", ["0", "1"])
def test_a_convolution_gives_the_layout_that_miopen_would(suggest_nhwc, monkeypatch):
    monkeypatch.setenv("PYTORCH_MIOPEN_SUGGEST_NHWC", suggest_nhwc)
    x = image().contiguous(memory_format=torch.channels_last)
    with rocm_torch() as miopen:
        expected = torch.conv2d(x, W)
        with hipfind.torch.enable():
            assert_same([torch.conv2d(x, W) for _ in range(3)], [expected] * 3)
    assert (expected.is_contiguous(), miopen.convolutions) == (suggest_nhwc == "0", 1)


def test_miopens_batchnorm_operators_are_taken():
    model, x = Residual(), image()
    with rocm_torch() as miopen:
        expected = step(model, x)
        before = miopen.batch_norms
        with hipfind.torch.enable():
            assert_same(step(model, x), expected)
    assert miopen.batch_norms == before > 0
    assert {("batchnorm", "training"), ("batchnorm", "backward")} <= kinds()


def test_pytorch_still_runs_when_a_library_has_taken_back_the_kernel_below_ours():
    x = image()
    expected = torch.conv2d(x, W)
    with rocm_torch(), hipfind.torch.enable():
        torch.conv2d(x, W)
    assert_same(torch.conv2d(x, W), expected)
    with hipfind.torch.enable():
        assert_same(torch.conv2d(x, W), expected)
    assert ran() and hipfind.torch.report().rows[0].calls == 2
