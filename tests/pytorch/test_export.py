"""Packages that `hipfind.torch.export` writes, and PyTorch's own exporters under `enable`."""

import copy
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch._inductor import aoti_compile_and_package, aoti_load_package  # noqa: E402
from torch.export import Dim  # noqa: E402

import hipfind.torch  # noqa: E402
from hipfind.client.record import record_fused_workload  # noqa: E402
from hipfind.kernels.errors import HipfindError  # noqa: E402
from support.step_spellings import SPELLINGS, Parts  # noqa: E402
from support.tools import thorough  # noqa: E402
from support.torch_models import CrossStage, Decoder, Feedforward, Inception, Residual, assert_same, image  # noqa: E402

OPEN_SIZES = ({0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
WITHOUT_HIPFIND = """
import sys; sys.modules["hipfind"] = None
import torch
torch.backends.cudnn.allow_tf32 = False
model = torch._inductor.aoti_load_package(sys.argv[1])
torch.save([model(x) for x in torch.load(sys.argv[2])], sys.argv[2])
"""
on_a_gpu = pytest.mark.skipif(
    os.environ.get("TEST_TORCH_DEVICE", "cpu") == "cpu", reason="needs TEST_TORCH_DEVICE=cuda"
)


@pytest.fixture(autouse=True)
def quick_builds(monkeypatch):
    monkeypatch.setenv("HIPFIND_TRACE", "1")
    options = {"precompile_headers": False, "compile_wrapper_opt_level": "O0"}
    with torch._inductor.config.patch({f"aot_inductor.{name}": it for name, it in options.items()}), torch.no_grad():
        yield


def exported(model, x, folder, sizes=None):
    torch.set_default_device(None)  # PyTorch's exporter has tensors of its own on the cpu
    return hipfind.torch.export(torch.export.export(model, (x,), dynamic_shapes=sizes), folder / "model.pt2")


def what_ran(trace):
    return re.findall(r"hipfind: layer \d+ at \w+ ran (?:the )?(\w+)", trace)


def assert_close(got, expected, tolerance=1e-4):
    """Strides aside, which are Inductor's business."""
    assert_same(got.contiguous(), expected.contiguous(), tolerance)


def test_a_package_is_right_at_every_size_without_hipfind(tmp_path, shared_db):
    model = Residual().eval()
    inputs = [image(), image(3, 4, 7, 9), image(1, 4, 8, 5), image(2, 4, 1, 5), image()]
    with hipfind.torch.enable(db=shared_db, baseline=False):
        path = exported(model, image(), tmp_path, OPEN_SIZES)
    torch.save(inputs, tmp_path / "tensors")
    command = [sys.executable, "-c", WITHOUT_HIPFIND, path, tmp_path / "tensors"]
    bare = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}  # or else PyTorch looks for the installed hipfind
    done = subprocess.run(command, capture_output=True, text=True, env=bare)
    assert done.returncode == 0, done.stderr
    for x, y in zip(inputs, torch.load(tmp_path / "tensors"), strict=True):
        assert_close(y, model(x))
    assert what_ran(done.stderr) == [it for it in ("winner", "variant", "variant", "PyTorch", "winner") for _ in "12"]
    assert "on prepared weights" in done.stderr


@pytest.mark.parametrize("block", [Inception, pytest.param(CrossStage, marks=thorough)])
def test_a_packages_layers_write_into_their_concatenation(block, tmp_path, shared_db, capfd):
    model, x = block().eval(), image(2, 8, 5, 6)
    with hipfind.torch.enable(db=shared_db, baseline=False):
        path = exported(model, x, tmp_path)
    assert_close(aoti_load_package(path)(x), model(x))
    assert what_ran(capfd.readouterr().err) == ["winner"] * 4
    with zipfile.ZipFile(path) as package:
        (source,) = (package.read(name).decode() for name in package.namelist() if name.endswith("wrapper.cpp"))
    assert len(re.findall(r"hipfind_layer\({.*reinterpret_tensor", source)) == 3  # each has a slice among its tensors


def test_bad_arguments_are_refused_and_leave_the_file_alone(tmp_path):
    (path := tmp_path / "model.pt2").write_text("older")
    program = torch.export.export(nn.ReLU(), (image(),))
    with pytest.raises(HipfindError, match="not a ReLU"):
        hipfind.torch.export(nn.ReLU(), path)
    with pytest.raises(HipfindError, match=r"ends in \.pt2"):
        hipfind.torch.export(program, tmp_path / "model.so")
    with pytest.raises(HipfindError, match="cannot write"):
        hipfind.torch.export(program, tmp_path / "absent" / "model.pt2")
    with torch._inductor.config.patch(joint_custom_pre_pass=lambda _: 1 / 0), pytest.raises(Exception, match="by zero"):
        hipfind.torch.export(program, path)
    assert [each.read_text() for each in tmp_path.glob("*model*")] == ["older"]
    assert not list(tmp_path.glob(".hipfind*"))


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("strict", [False, True])
def test_pytorchs_own_export_under_enable_holds_only_its_own_operators(strict):
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), Decoder()).eval(), image()
    plain = torch.export.export(model, (x,), strict=strict)
    with hipfind.torch.enable():
        program = torch.export.export(model, (x,), strict=strict)
    assert program.graph_module.code == plain.graph_module.code
    assert_same(program.module()(x), model(x))


@thorough
@pytest.mark.usefixtures("unmeasured")
def test_a_stock_package_made_and_run_under_enable_is_right(tmp_path):
    model, x = Residual().eval(), image()
    with hipfind.torch.enable():
        path = aoti_compile_and_package(torch.export.export(model, (x,)), package_path=str(tmp_path / "stock.pt2"))
        y = aoti_load_package(path)(x)
    assert_close(y, model(x))
    assert b"hipfind.launcher" not in Path(path).read_bytes()


@thorough
@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_onnx_model_made_under_enable_is_right(dynamo, tmp_path):
    onnxruntime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    model, x = Residual().eval(), image()
    with hipfind.torch.enable():
        torch.onnx.export(model, (image(),), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.cpu().numpy()})
    assert_close(torch.tensor(y), model(x))


class EveryStep(nn.Module):
    def __init__(self):
        super().__init__()
        activations = [nn.ReLU6(), nn.LeakyReLU(0.2), nn.GELU(), nn.GELU("tanh"), nn.Hardswish(), nn.Sigmoid()]
        self.activated = nn.ModuleList(nn.Sequential(nn.Conv2d(4, 16, 3, padding=1), each) for each in activations)
        self.decoder, self.instance_norm = Decoder(), nn.InstanceNorm2d(8, eps=0.1, affine=True)
        self.transposed, self.flat = nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.Conv1d(4, 5, 3, padding=1)

    def forward(self, x):
        others = self.instance_norm(self.decoder(x)), self.transposed(x), self.flat(x[:, :, 0])
        return *(each(4 * x) for each in self.activated), *others


@thorough
@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_each_fused_step_is_right_in_our_kernels_and_in_pytorchs(dtype, tolerance, tmp_path, capfd):
    model, inputs = EveryStep().to(dtype).eval(), [image(3, 4, 7, 9).to(dtype), image(3, 4, 7, 1).to(dtype)]
    package = aoti_load_package(exported(model, image().to(dtype), tmp_path, OPEN_SIZES))
    for x, expected in zip(inputs, ("variant", "PyTorch"), strict=True):
        for got, wanted in zip(package(x), model(x), strict=True):
            assert_close(got, wanted, tolerance)
        assert what_ran(capfd.readouterr().err) == [expected] * 12


@pytest.mark.usefixtures("unmeasured")
@pytest.mark.parametrize("count", [4, pytest.param(15, marks=thorough)])
def test_with_fixed_sizes_a_package_holds_all_the_back_ends_layers_and_steps(count, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("hipfind.torch.compiled.fusions.LEAST_STATISTICS_BYTES", 0)

    def pooled_and_normed(m, x):
        pooled = m.conv(torch.nn.functional.avg_pool2d(x, 2))
        return m.linear(torch.nn.functional.layer_norm(pooled.permute(0, 2, 3, 1), [8], m.norm.weight, m.norm.bias))

    def channels_last(x):
        return x.contiguous(memory_format=torch.channels_last)

    model, x = Parts([*list(SPELLINGS)[:count], pooled_and_normed]), channels_last(image(2, 8, 4, 6))
    workload = record_fused_workload(model.to(memory_format=torch.channels_last), x).splitlines()
    package = aoti_load_package(exported(model, x, tmp_path))
    misaligned = image(385).to(x.device)[1:].view(2, 4, 6, 8).permute(0, 3, 1, 2)
    titles = "\n".join(row.title for row in hipfind.torch.report().rows)
    for given in (x, misaligned):
        for got, wanted in zip(package(given), model(given), strict=True):
            assert_close(got, wanted)
        assert what_ran(capfd.readouterr().err) == ["variant"] * len(workload), f"export found only:\n{titles}"
    assert all(word in titles for word in ("+factor", "+statistics", "+glu", "gate", "pad", "pooling", "layernorm"))


@pytest.mark.usefixtures("unmeasured")
def test_layers_are_chosen_by_the_strides_of_a_run_and_not_by_those_of_the_export(tmp_path, capfd):
    """Without the vendor's library, as in an export, this convolution's result is channels first."""

    def normed_and_viewed(m, x):
        y = m.conv(x)
        normed = torch.nn.functional.layer_norm(y.movedim(1, -1), [8], m.norm.weight, m.norm.bias)
        return normed, y.contiguous().view(-1).sin(), m.conv(y).relu()

    model, x = Parts([normed_and_viewed]), image(2, 8, 3, 4, 5).contiguous(memory_format=torch.channels_last_3d)
    model.conv = nn.Conv3d(8, 8, 2)
    package = aoti_load_package(exported(model, x, tmp_path))
    for got, wanted in zip(*package(x), *model(x), strict=True):
        assert_close(got, wanted)
    assert what_ran(capfd.readouterr().err) == ["variant"] * 3


@thorough
@pytest.mark.usefixtures("unmeasured")
def test_a_package_holds_the_linear_layers_that_the_back_end_takes(tmp_path, capfd):
    model = Feedforward().eval()
    package = aoti_load_package(exported(model, image(2, 5, 8), tmp_path, ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)))
    misaligned = image(81)[1:].view(2, 5, 8)
    for x, expected in ((image(3, 7, 8), "variant"), (image(1, 1, 8), "variant"), (misaligned, "variant")):
        assert_close(package(x), model(x))
        assert what_ran(capfd.readouterr().err) == [expected] * 2


@thorough
def test_a_package_leaves_a_linear_layer_to_the_vendor_where_that_wins(tmp_path, monkeypatch):
    monkeypatch.setattr("hipfind.torch.compiled.rivalry.inductor_us", lambda *_: 0.001)
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU()), image(5, 8)
    with pytest.warns(RuntimeWarning, match="none of its kernels"):
        path = exported(model, x, tmp_path)
    assert_close(aoti_load_package(path)(x), model(x))
    assert [row.time_us > 0 for row in hipfind.torch.report().rows] == [True]


class Changing(nn.Module):
    """Its weights are a buffer that it updates, and its input."""

    def __init__(self):
        super().__init__()
        self.register_buffer("w", torch.randn(16, 4, 3, 3))
        self.norm = nn.BatchNorm2d(16)

    def forward(self, x):
        y = torch.conv2d(x, self.w.mul_(2)) + torch.conv2d(x, x[:1, :, :3, :3].repeat(16, 1, 1, 1))
        return y + self.norm(y) + self.norm.running_mean.sum()


@thorough
@pytest.mark.usefixtures("unmeasured")
def test_weights_that_change_are_not_taken_for_constants(tmp_path, capfd):
    model, inputs = Changing(), [image() for _ in range(3)]
    package = aoti_load_package(exported(copy.deepcopy(model), image(), tmp_path))
    for x in inputs:
        assert_close(package(x), model(x))
    trace = capfd.readouterr().err
    assert what_ran(trace) == ["variant"] * 6
    assert "prepared" not in trace


@thorough
def test_a_package_that_holds_none_of_our_kernels_says_so(tmp_path):
    model, x = Residual().eval(), image()
    with hipfind.torch.enable(mode="fast"), pytest.warns(RuntimeWarning, match="none of its kernels"):
        path = exported(model, x, tmp_path)
    assert_close(aoti_load_package(path)(x), model(x))


@thorough
@pytest.mark.usefixtures("unmeasured")
def test_libtorch_loads_a_package_from_cpp(tmp_path):
    torch.set_default_device(None)
    model, folder = Residual().eval(), Path(torch.__file__).parent
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HIPFIND_DEVICE", "cpu")
        path = exported(model, image(), tmp_path, OPEN_SIZES)
    flags = ["-std=c++20", f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib"]
    flags += ["-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"]  # a package may need libtorch.so itself
    subprocess.run(["c++", Path(__file__).with_name("load_package.cpp"), "-o", tmp_path / "load", *flags], check=True)
    done = subprocess.run([tmp_path / "load", path, "3"], capture_output=True, text=True, env={"HIPFIND_TRACE": "1"})
    assert done.returncode == 0, done.stderr
    assert_close(torch.tensor(list(map(float, done.stdout.split()))), model(torch.ones(3, 4, 6, 10)).flatten())
    assert what_ran(done.stderr) == ["variant"] * 2


@on_a_gpu
@pytest.mark.usefixtures("unmeasured")
def test_a_package_runs_on_a_side_stream_and_in_a_graph(tmp_path, capfd):
    model, given, x, stream = Residual().half().eval(), image().half(), image().half(), torch.cuda.Stream()
    package = aoti_load_package(exported(model, x, tmp_path), run_single_threaded=True)
    expected, graph = model(given), torch.cuda.CUDAGraph()
    package(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        y = package(x.copy_(given))
    stream.synchronize()
    assert_close(y, expected, 1e-2)

    with torch.cuda.graph(graph):
        y = package(x.zero_().add_(given))
    graph.replay()
    assert_close(y, expected, 1e-2)
    assert what_ran(capfd.readouterr().err) == ["variant"] * 3 * 3  # two convolutions and a pooling
