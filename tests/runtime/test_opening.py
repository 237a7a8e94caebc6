"""Saved invokers, bundles and answers, opened through hipfind.h."""

import base64
import hashlib
import json
import lzma
import platform
import re
import shutil
import sqlite3
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from hipfind.client import Invoker
from hipfind.engine import LocalClient
from hipfind.engine.bundles import make_bundle
from hipfind.perfdb.results.rows import trial_digest
from hipfind.solvers.families import Family
from hipfind.solvers.parse import parse_problem
from support.c_interface import C, Refusal, find, find_family, from_answer, open_bundle, open_saved, run
from support.tools import thorough

FORMATS = Path(__file__).with_name("formats")


def numbers(*lengths):
    return np.random.default_rng(0).integers(-9, 9, lengths).astype(np.float32)


def assert_sums(invoker, lengths=(4, 8), sizes=()):
    x = numbers(*lengths)
    assert run(invoker, sizes, x=x).tolist() == x.sum(1, keepdims=True).tolist()


def changed(bundle, folder, *statements):
    with closing(sqlite3.connect(copy := shutil.copy(bundle, folder / "changed"))) as connection, connection:
        for statement in statements:
            connection.execute(*statement if isinstance(statement, tuple) else (statement,))
    return copy


def test_each_source_gives_an_invoker_that_says_what_it_is_and_takes_only_its_own_size(shipped):
    bundle = open_bundle(shipped.bundle)
    invokers = open_saved(shipped.saved), from_answer(shipped.answer, shipped.codes), find(bundle, shipped.sums)
    C.hipfind_bundle_close(bundle)
    for invoker in invokers:
        assert C.hipfind_network_config(invoker).decode() == shipped.sums
        assert C.hipfind_solver(invoker) == b"reduce_threadwise_dynamic"
        assert_sums(invoker)
        assert_sums(invoker, sizes=(4, 8))
        with pytest.raises(Refusal, match="OUTSIDE_CONDITIONS: this invoker is for one size only"):
            run(invoker, (5, 8))


def test_a_bundle_lists_its_keys_and_answers_an_unseen_size_from_the_family(shipped):
    bundle = open_bundle(shipped.bundle)
    keys = [shipped.sums, shipped.pooling_family.key, shipped.sums_family.key]
    assert [C.hipfind_bundle_key(bundle, index) for index in range(4)] == [*map(str.encode, keys), None]
    by_name = find(bundle, shipped.sums_family.at((5, 9)).network_config)
    for invoker in (by_name, find_family(bundle, shipped.sums_family.key, (5, 9))):
        assert_sums(invoker, (5, 9))
        assert_sums(invoker, (3, 11), sizes=(3, 11))
        with pytest.raises(Refusal, match="OUTSIDE_CONDITIONS"):
            run(invoker, (5, 2**40))
    with pytest.raises(Refusal, match="OUTSIDE_CONDITIONS: no invoker of reduce"):
        find_family(bundle, shipped.sums_family.key, (5, 9, 2))
    with pytest.raises(Refusal, match=r"NOT_FOUND: .* has no family conv"):
        find_family(bundle, "conv", (5, 9))


@pytest.mark.parametrize("recorded", [1, 3])
def test_a_bundle_answers_every_batch_size_whichever_was_recorded(recorded, tmp_path):
    def pooling(batch):
        return parse_problem(f"pool -n {batch} -c 2 -H 4 -W 4 -y 2 -x 2 -u 2 -v 2 -F 1")

    with LocalClient(tmp_path / "perf.db", device="cpu") as client:
        client.find(pooling(recorded).network_config, solvers=["pool_direct"])
        make_bundle(client.engine, [pooling(recorded)], tmp_path / "bundle", {})
    for batch in (1, 5):
        x, invoker = numbers(batch, 2, 4, 4), find(open_bundle(tmp_path / "bundle"), pooling(batch).network_config)
        assert run(invoker, x=x).tolist() == x.reshape(batch, 2, 2, 2, 2, 2).max((3, 5)).tolist()


@thorough
def test_a_bundle_answers_a_linear_layer_at_other_rows(tmp_path):
    def linear(*leading):
        x, w = ({"lengths": lengths, "dtype": "fp32"} for lengths in ([*leading, 8], [6, 8]))
        return parse_problem({"operation": "linear", "x": x, "w": w, "activation": "relu"})

    with LocalClient(tmp_path / "perf.db", device="cpu") as client:
        client.find(linear(2, 3).network_config, solvers=["linear_naive"])
        make_bundle(client.engine, [linear(2, 3)], tmp_path / "bundle", {})
    for leading in ((2, 3), (1, 5), (4, 70)):
        x, w = numbers(*leading, 8), numbers(6, 8)
        invoker = find(open_bundle(tmp_path / "bundle"), linear(*leading).network_config)
        assert run(invoker, x=x, w=w).tolist() == np.maximum(x @ w.T, 0).tolist()


def test_a_family_answers_only_for_its_own_members(shipped):
    bundle, member = open_bundle(shipped.bundle), shipped.pooling_family.at((3, 2, 5, 7)).network_config
    x = np.pad(numbers(3, 2, 5, 7), [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=-np.inf)
    assert run(find(bundle, member), x=x[..., :5, :7]).tolist() == x.reshape(3, 2, 3, 2, 4, 2).max((3, 5)).tolist()
    changes = [("y:3x2x3x4", "y:3x2x2x3"), ("NCHW", "NHWC"), ("fp32", "fp16"), ("3x2x", "3x4x"), (":3x", ":1x")]
    for old, new in [*changes, ("max", "avg"), ("5x7", "5x"), ("5x7", f"5x{2**70}"), (member, ""), (member, "x:")]:
        assert old in member
        with pytest.raises(Refusal, match=r"NOT_FOUND: .* has no kernel for"):
            find(bundle, member.replace(old, new))


def test_a_family_of_permuted_axes_tells_the_orders_apart(tmp_path):
    def sums(lengths, strides):
        x = {"lengths": lengths, "strides": strides, "dtype": "fp32"}
        return parse_problem({"operation": "reduce", "op": "add", "axes": [1], "x": x})

    with LocalClient(tmp_path / "perf.db", device="cpu") as client:
        client.engine.families.find(first := sums([4, 8, 3], [1, 4, 32]), fixed=True)
        make_bundle(client.engine, [], tmp_path / "bundle", {}, [Family.of(first).key])
    bundle = open_bundle(tmp_path / "bundle")
    assert_sums(find(bundle, sums([4, 9, 3], [1, 4, 36]).network_config), (4, 9, 3))
    with pytest.raises(Refusal, match="NOT_FOUND"):
        find(bundle, sums([4, 9, 3], [9, 1, 36]).network_config)


def test_the_terms_choose_among_a_problems_winners(shipped, tmp_path):
    plan = json.loads(shipped.answer)["winner"]["invoker"]
    loose = {name: slot | {"alignment_bytes": 4} for name, slot in plan["tensors"].items()}
    strict = {name: slot | {"alignment_bytes": 16} for name, slot in plan["tensors"].items()}
    trials = {  # the time, the time with prepared weights, whether it is deterministic, the workspace, the tensors
        "fastest": (1, None, False, 512, strict),
        "steady": (2, 0.5, True, 512, strict),
        "frugal": (3, None, True, 0, strict),
        "lenient": (4, None, True, 0, loose),
    }
    kept = "problem_id, device_id, solver_version, source_hash, config, outcome, samples, workspace_bytes, dynamic"
    kept += ", compile_s, message, driver, compiler, measured_at"
    copy = f"""INSERT INTO trials (solver, time_us, prepared_time_us, deterministic, invoker_json, digest, {kept})
        SELECT ?, ?, ?, ?, ?, ?, {kept} FROM trials LIMIT 1"""
    statements = ["UPDATE trials SET time_us = 100"]
    for solver, (*facts, workspace_bytes, tensors) in reversed(trials.items()):
        text = json.dumps(plan | {"workspace_bytes": workspace_bytes, "tensors": tensors})
        statements.append((copy, (solver, *facts, text, trial_digest(shipped.sums, text))))
    bundle = open_bundle(changed(shipped.bundle, tmp_path, *statements))

    def winner(**terms):
        return C.hipfind_solver(find(bundle, shipped.sums, **terms)).decode()

    assert winner() == winner(limits_workspace=1, workspace_limit_bytes=512) == "fastest"
    assert winner(deterministic=1) == winner(constant_weights=1) == "steady"
    assert (winner(limits_workspace=1), winner(alignment_bytes=8)) == ("frugal", "lenient")


def test_threads_share_a_bundle(shipped):
    bundle = open_bundle(shipped.bundle)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: assert_sums(find(bundle, shipped.sums)), range(40)))


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE trials SET invoker_json = invoker_json || ' '", "the entry of reduce.* does not match its digest"),
        ("UPDATE trials SET digest = NULL", "a row has no digest"),
        ("UPDATE families SET body = body || ' '", "the entry of reduce.* does not match its digest"),
        ("UPDATE code_objects SET code = substr(code, 2)", "the code object .* does not match its digest"),
        ("DELETE FROM code_objects", "it lacks the code object"),
        ("DROP TABLE trials", "it lacks some of a bundle's tables"),
        ("UPDATE alembic_version SET version_num = '9999'", "its format is 9999, which needs a newer hipfind"),
    ],
)
def test_a_damaged_bundle_is_refused_with_the_cause(shipped, tmp_path, statement, cause):
    with pytest.raises(Refusal, match=f"BAD_DATA: .*changed is damaged.*: {cause}"):
        bundle = open_bundle(changed(shipped.bundle, tmp_path, statement))
        find(bundle, shipped.sums)
        find_family(bundle, shipped.sums_family.key, (4, 8))


def test_truncated_foreign_and_missing_files_are_refused(shipped, tmp_path):
    path = tmp_path / "file"
    for opener, whole, other in (
        (open_saved, shipped.saved, shipped.bundle),
        (open_bundle, shipped.bundle, shipped.saved),
    ):
        data = whole.read_bytes()
        for foreign in (b"", b"text\n" * 999, data[:10], data[: len(data) // 2], data[:-30], other.read_bytes()):
            path.write_bytes(foreign)
            with pytest.raises(Refusal, match=r"BAD_DATA: .*file is damaged, or is not an? (invoker|bundle)"):
                opener(path)
        with pytest.raises(Refusal, match=r"NOT_FOUND: cannot read .*absent: No such file"):
            opener(tmp_path / "absent")
        with pytest.raises(Refusal, match="Is a directory"):
            opener(tmp_path)
    with pytest.raises(Refusal, match="`hipfind bundle` makes a bundle of a perf db"):
        open_bundle(shipped.perf_db)


def test_a_saved_invoker_with_any_byte_changed_is_refused_or_still_right(shipped, tmp_path):
    data, path, refused = shipped.saved.read_bytes(), tmp_path / "file", 0
    places = [*range(0, len(data) - 300, 41), *range(len(data) - 300, len(data))]
    for at in places:
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
        try:
            assert_sums(open_saved(path))
        except Refusal as refusal:
            refused += str(refusal).startswith("BAD_DATA")
    assert refused > len(places) / 2


def test_launches_that_were_changed_before_the_archive_was_packed_again_are_refused(shipped, tmp_path):
    with zipfile.ZipFile(shipped.saved) as sound, zipfile.ZipFile(tmp_path / "file", "w") as damaged:
        for name in sound.namelist():
            damaged.writestr(name, sound.read(name).replace(b'"lds_bytes": ', b'"lds_bytes":  '))
    with pytest.raises(Refusal, match="do not match their digest"):
        open_saved(tmp_path / "file")


def test_an_answers_code_is_checked_against_its_digest_at_every_length_of_the_last_block(shipped):
    ((code_id, code),) = shipped.codes.items()
    for padded in (code + bytes(count) for count in range(64)):
        digest = b"sha-256=:%s:" % base64.b64encode(hashlib.sha256(padded).digest())
        from_answer(shipped.answer, {code_id: padded}, digest)
    with pytest.raises(Refusal, match=r"BAD_DATA: .* does not match its digest"):
        from_answer(shipped.answer, shipped.codes, digest)


def test_a_bad_answer_is_refused_with_the_cause(shipped):
    ((code_id, code),) = shipped.codes.items()
    for answer, codes, cause in [
        (b'{"status": 422, "detail": "int8 is %s"}', {}, "NOT_FOUND: the service refused the find: int8 is %s"),
        (b'{"winner": {"solver": "ConvAsm"}}', {}, "NOT_FOUND: the answer's winner has no invoker"),
        (b"<html>", {}, "BAD_DATA: the answer is damaged"),
        (shipped.answer[:-1], shipped.codes, "BAD_DATA: the answer is damaged"),
        (shipped.answer.replace(code_id.encode(), b"../x"), {"../x": code}, "a code id is not hexadecimal"),
        (shipped.answer, {}, f"NOT_FOUND: the code object {code_id} could not be fetched"),
        (shipped.answer, {code_id: code[:-1]}, "a code object is cut short"),
        (shipped.answer, {code_id: b'{"status": 404}'}, "a code object is no ELF file"),
    ]:
        with pytest.raises(Refusal, match=re.escape(cause)):
            from_answer(answer, codes)


@pytest.mark.parametrize(
    ("device", "cause"),
    [("hip:0", "WRONG_DEVICE"), ("cpu:gfx1100", "WRONG_DEVICE"), ("cpu:1", "WRONG_DEVICE"), ("gpu", "is not a device")],
)
def test_a_wrong_device_is_refused(shipped, device, cause):
    for opener, source in (open_saved, shipped.saved), (open_bundle, shipped.bundle):
        with pytest.raises(Refusal, match=cause):
            opener(source, device)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the files hold machine code")
def test_a_saved_invoker_and_a_bundle_of_format_0002_run_from_c_and_from_python(tmp_path):
    (tmp_path / "bundle").write_bytes(lzma.decompress((FORMATS / "0002.bundle.xz").read_bytes()))
    name = parse_problem("conv -n 2 -c 4 -H 6 -W 6 -k 4 -y 3 -x 3 -p 1 -q 1 -F 1").network_config
    x, w, y = numbers(2, 4, 6, 6), numbers(4, 4, 3, 3), np.zeros((2, 4, 6, 6), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    expected = np.einsum("nchwij,kcij->nkhw", windows, w).tolist()
    for invoker in (open_saved(FORMATS / "0002.invoker"), find(open_bundle(tmp_path / "bundle"), name)):
        assert run(invoker, x=x, w=w).tolist() == expected
    Invoker.load(FORMATS / "0002.invoker")(x=x, w=w, y=y)
    assert y.tolist() == expected
