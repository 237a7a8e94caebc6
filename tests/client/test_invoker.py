"""An invoker runs on each kind of tensor, refuses any that it was not built for, and works from a file."""

import copy
import pickle
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hipfind.client import HipfindError, Invoker, TensorError
from hipfind.client.addresses import AddressChecks
from hipfind.client.frameworks import torch_form
from hipfind.kernels.dtypes import DType
from hipfind.kernels.invoker import TensorSlot

SUMS = [28, 92, 156, 220]


def make_x(dtype=np.float32):
    return np.arange(32).reshape(4, 8).astype(dtype)


def read_only(array):
    array.flags.writeable = False
    return array


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", [DType.FP32, DType.BF16])
def test_numpy_arrays_and_a_scalar_that_holds_for_one_call(row_sums, dtype):
    invoker, x, y = row_sums(dtype), read_only(make_x(dtype.numpy)), np.zeros((4, 1), dtype.numpy)
    invoker(x=x, y=y, alpha=0.5)
    assert y.ravel().tolist() == [total / 2 for total in SUMS]
    invoker(x=x, y=y)
    assert y.ravel().tolist() == SUMS


def test_any_dlpack_tensor_and_an_axis_of_length_one_left_out(row_sums):
    y = np.zeros(4, np.float32)
    row_sums()(x=OnlyDlpack(make_x()), y=OnlyDlpack(y))
    assert y.tolist() == SUMS


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": make_x().reshape(8, 4)}, r"x must have the shape \(4, 8\), not \(8, 4\)"),
        ({"y": np.zeros((1, 4), np.float32)}, r"y must have the shape \(4, 1\)"),
        ({"x": np.asfortranarray(make_x())}, r"x must have the strides \(8, 1\).*not \(1, 4\)"),
        ({"x": make_x()[::-1]}, r"not \(-8, 1\)"),
        ({"x": OnlyDlpack(np.asfortranarray(make_x()))}, "x must have the strides"),
        ({"x": make_x(np.float64)}, "x must have the type float32, not float64"),
        ({"x": make_x(">f4")}, "x must have the type float32, not >f4"),
        ({"x": OnlyDlpack(make_x(np.int32))}, "not int32"),
        ({"x": np.zeros(33, np.float32)[1:].reshape(4, 8)}, "x must be aligned to 16 bytes"),
        ({"y": read_only(np.zeros((4, 1), np.float32))}, "y is an output, but it is read-only"),
        ({"x": [[0.0] * 8] * 4}, "x must be a NumPy, PyTorch, CuPy or DLPack tensor, not a list"),
        ({"w": make_x()}, "w is not an argument: this invoker takes x, y, alpha=1"),
        ({"alpha": "much"}, "alpha must be a number"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_runs(row_sums, change, cause):
    y = np.zeros((4, 1), np.float32)
    with pytest.raises(TensorError, match=cause):
        row_sums()(**{"x": make_x(), "y": y} | change)
    assert not y.any()


def test_a_missing_tensor_and_an_output_on_top_of_an_input_are_refused(row_sums):
    x = make_x()
    with pytest.raises(TensorError, match="y is missing"):
        row_sums()(x=x)
    with pytest.raises(TensorError, match="y is an output, so no other argument may share its memory"):
        row_sums()(x=x, y=x.ravel()[:4])


def test_pytorch_tensors_are_still_checked_after_a_good_call(row_sums, torch):
    invoker = row_sums(DType.BF16)
    x = torch.arange(32).reshape(4, 8).bfloat16().requires_grad_()
    for _ in range(2):
        y = x.new_zeros(4, 1)
        invoker(x=x, y=y)
        assert y.ravel().tolist() == SUMS
    wrong = {
        "shape": x[:3],
        "strides": x.T.contiguous().T,
        "type": x.half(),
        "aligned": x.new_zeros(33)[1:].view(4, 8),
        "is on meta": x.to("meta"),
        "dense": x.detach().to_sparse(),
    }
    for cause, tensor in wrong.items():
        with pytest.raises(TensorError, match=cause):
            invoker(x=tensor, y=y)
    with pytest.raises(TensorError, match="share its memory"):
        invoker(x=x, y=x.detach().as_strided((4, 1), (1, 1)))
    x.data = x.data[:3]  # the very object that passed before
    with pytest.raises(TensorError, match="shape"):
        invoker(x=x, y=y)


def test_a_call_like_an_earlier_one_is_recognised_with_this_pytorch(torch):
    x = torch.zeros(4, 8)
    form = torch_form([x])
    assert form.fits(torch.ones(4, 8))
    assert not any(map(form.fits, [x[:3], x.T.contiguous().T, x.half(), x.to("meta"), x.to_sparse(), x.numpy()]))


def test_threads_can_share_an_invoker(row_sums):
    invoker, x = row_sums(), make_x()

    def run(alpha):
        y = np.zeros(4, np.float32)
        invoker(x=x, y=y, alpha=alpha)
        return y[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(300))) == [SUMS[0] * alpha for alpha in range(300)]


def test_a_saved_invoker_runs_with_no_service_no_compiler_and_no_cache(row_sums, tmp_path):
    row_sums().save(tmp_path / "sums.invoker")
    script = """
import numpy as np
from hipfind.client import Invoker
y = np.zeros(4, np.float32)
Invoker.load("sums.invoker")(x=np.ones((4, 8), np.float32), y=y)
print(y)
"""
    bare = {"PATH": "", "HOME": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=bare) == b"[8. 8. 8. 8.]\n"


def test_a_damaged_file_is_refused_wherever_the_damage_is(row_sums, tmp_path):
    path = tmp_path / "sums.invoker"
    row_sums().save(path)
    data, plan, refused = path.read_bytes(), row_sums().plan, 0
    places = [*range(0, len(data) - 300, 61), *range(len(data) - 300, len(data))]
    for damaged in [data[:-40], b"", *(data[:at] + bytes([data[at] ^ 0xFF]) + data[at + 1 :] for at in places)]:
        path.write_bytes(damaged)
        try:
            assert Invoker.load(path).plan == plan  # a byte that means nothing, such as a date's
        except HipfindError as error:
            refused += "is damaged" in str(error)
    assert refused > len(places) / 2


def test_launches_that_were_damaged_before_the_archive_was_packed_again_are_refused(row_sums, tmp_path):
    row_sums().save(tmp_path / "sound")
    with zipfile.ZipFile(tmp_path / "sound") as sound, zipfile.ZipFile(tmp_path / "damaged", "w") as damaged:
        for name in sound.namelist():
            damaged.writestr(name, sound.read(name).replace(b'"lds_bytes": 0', b'"lds_bytes": 1'))
    with pytest.raises(HipfindError, match="do not match their digest"):
        Invoker.load(tmp_path / "damaged")


def test_a_file_of_the_first_release_says_nothing_of_its_source(row_sums, tmp_path):
    invoker, y = row_sums(), np.zeros(4, np.float32)
    with zipfile.ZipFile(tmp_path / "old", "w") as archive:
        archive.writestr("invoker.json", invoker.plan.model_dump_json(exclude_none=True))
        archive.writestr(invoker.plan.code_ids[0], invoker.fetch_code(invoker.plan.code_ids[0]))
    old = Invoker.load(tmp_path / "old")
    old(x=make_x(), y=y)
    assert (y.tolist(), old.solver, old.network_config, old.release) == (SUMS, None, None, None)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda invoker: pickle.loads(pickle.dumps(invoker))])
def test_a_used_invoker_can_be_copied_and_pickled(row_sums, duplicate):
    invoker, y = row_sums(), np.zeros(4, np.float32)
    invoker(x=make_x(), y=y, alpha=2)
    duplicate(invoker)(x=make_x(), y=y)
    assert y.tolist() == SUMS


@pytest.mark.parametrize("start", [4, 28])
def test_an_output_that_partly_overlaps_an_input_is_refused(row_sums, start):
    memory = np.arange(64, dtype=np.float32)
    with pytest.raises(TensorError, match=r"y is an output.*but x does"):
        row_sums()(x=memory[:32].reshape(4, 8), y=memory[start : start + 4])
    row_sums()(x=memory[:32].reshape(4, 8), y=memory[32:36])
    assert memory[32:36].tolist() == SUMS


def test_slices_that_interleave_without_sharing_an_element_are_taken():
    half = TensorSlot(lengths=(4, 8), strides=(16, 1), dtype=DType.FP32, access="in", alignment_bytes=4)
    check = AddressChecks({"x": half, "y": half.model_copy(update={"access": "out"})}).check
    check([4096, 4096 + 32])
    with pytest.raises(TensorError, match="share its memory"):
        check([4096, 4096 + 28])


def test_autograd_hears_of_a_write_to_a_pytorch_output(row_sums, torch):
    invoker, x, y = row_sums(), torch.ones(4, 8), torch.zeros(4)
    for given in (x, x, x.numpy()):  # a first call, a repeat, and a mix of libraries
        loss = (torch.ones(4, requires_grad=True) * y).sum()
        invoker(x=given, y=y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert x._version == 0
    with torch.inference_mode():
        invoker(x=x, y=torch.zeros(4))


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_prepared_launches_run_once(row_sums, torch, library):
    x, y = make_x(), np.zeros(4, np.float32)
    wrap = torch.from_numpy if library == "torch" else np.asarray
    invoker = row_sums(prepares=True)
    run = invoker.prepare(x=wrap(x))
    x[:] = 0
    run(y=wrap(y), alpha=2)
    assert y.tolist() == [2 * total for total in SUMS]
    with pytest.raises(TensorError, match="x was given to prepare"):
        run(x=x, y=y)
    with pytest.raises(TensorError, match="x is missing"):
        invoker.prepare()


def test_an_invoker_with_nothing_to_prepare_only_keeps_the_weights(row_sums):
    y = np.zeros(4, np.float32)
    row_sums().prepare(x=make_x())(y=y)
    assert y.tolist() == SUMS
