"""Small MIOpen databases with invented times, and a reader of MIOpen's files that shares no code with hipfind's."""

import bz2
import sqlite3
from contextlib import closing

ALGORITHM = "miopenConvolutionFwdAlgoDirect"
DEVICE = "gfx942:304"
VERSION = "3_5_2_abc"
SYSTEM_FIND, SYSTEM_PERF = "gfx942130.HIP.fdb.txt", "gfx942130.db.txt"
USER_FIND, USER_PERF = f"gfx942130.HIP.{VERSION}.ufdb.txt", f"gfx942130.HIP.{VERSION}.udb.txt"
PERF_COLUMNS = (
    "spatial_dim, in_channels, in_h, in_w, in_d, fil_h, fil_w, fil_d, out_channels, batchsize, pad_h, pad_w, pad_d,"
    " conv_stride_h, conv_stride_w, conv_stride_d, dilation_h, dilation_w, dilation_d, bias, group_count, layout,"
    " data_type, direction"
)


def line(batch=1):
    return f"conv -n {batch} -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -p 1 -q 1 -F 1"


def key(batch=1):
    return f"8-9-9-3x3-8-9-9-{batch}-1x1-1x1-1x1-0-NCHW-FP32-F"


def perf_key(batch=1):
    return f"2x8x9x9x1x3x3x1x8x{batch}x1x1x0x1x1x0x1x1x0x0x1xNCHWxFP32xF"


def find_record(its_key, **times_ms):
    """A value is a time, or a time and a workspace."""
    costs = {solver: cost if isinstance(cost, tuple) else (cost, 0) for solver, cost in times_ms.items()}
    return f"{its_key}=" + ";".join(f"{solver}:{t},{size},{ALGORITHM}" for solver, (t, size) in costs.items()) + "\n"


def perf_record(its_key, **params):
    return f"{its_key}=" + ";".join(f"{solver}:{text}" for solver, text in params.items()) + "\n"


def records_in(path):
    """{key: {solver: value}}, where a find-db's value is (time as written, workspace, algorithm) in either form."""
    data = path.read_bytes()
    if data.startswith(b"SQLite"):
        records = {}
        with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as db:
            query = f"SELECT solver, params, {PERF_COLUMNS} FROM perf_db JOIN config ON config.id = perf_db.config"
            for solver, params, *fields in db.execute(query):
                records.setdefault("x".join(map(str, fields)), {})[solver] = params
        return records
    lines = (bz2.decompress(data) if path.suffix == ".bz2" else data).decode().splitlines()
    item = _find_item if "fdb" in path.name else lambda name, values: (name, values)
    pairs = (text.split("=", 1) for text in lines if text)
    return {its_key: dict(item(*it.split(":", 1)) for it in items.split(";")) for its_key, items in pairs}


def _find_item(name, values):
    fields = values.split(",")
    return (fields[0], (*fields[1:3], name)) if name.startswith("miopenConvolution") else (name, tuple(fields))
