"""Small problems of every operation and direction, in the layouts that models use."""

from hipfind.solvers.parse import parse_problem


def tensor(lengths, layout=None, dtype="fp16"):
    return {"lengths": list(lengths), "dtype": dtype} | ({"layout": layout} if layout else {})


def conv(x, w, layout="NCHW", dtype="fp16", **fields):
    tensors = {"x": tensor(x, layout, dtype), "w": tensor(w, layout, dtype)}
    return parse_problem({"operation": "conv", **tensors, **fields})


def of_x(operation, x, layout="NCHW", dtype="fp16", **fields):
    return parse_problem({"operation": operation, "x": tensor(x, layout, dtype), **fields})


def usual_problems():
    for layout in ("NCHW", "NHWC"):
        for direction in ("forward", "backward_data", "backward_weights"):
            yield conv((2, 16, 12, 10), (32, 16, 3, 3), layout, direction=direction, pads=[1, 1])
            yield conv((1, 64, 12, 10), (24, 64, 3, 3), layout, "fp32", direction=direction, strides=[2, 2])
            yield conv((2, 16, 12, 10), (16, 1, 3, 3), layout, direction=direction, pads=[1, 1], groups=16)
        yield conv((2, 256, 6, 6), (16, 256, 1, 1), layout, bias=True, residual=True, activation="relu")
        yield conv(
            (1, 8, 1, 40), (8, 4, 1, 16), layout, "fp32", transposed=True, strides=[1, 8], pads=[0, 4], bias=True
        )
        statistics, padding = {"step": "statistics", "per": "image"}, {"step": "pad", "before": [2, 0], "after": [0, 1]}
        yield conv((2, 16, 12, 10), (32, 16, 3, 3), layout, loads=["gate", padding], stores=["batchnorm", statistics])
        for direction in ("inference", "training", "backward"):
            yield of_x("batchnorm", (4, 16, 12, 10), layout, direction=direction)
        yield of_x("batchnorm", (1, 16, 12, 10), layout, direction="training", residual=True, activation="relu")
        for direction in ("forward", "backward"):
            yield of_x("groupnorm", (2, 32, 12, 10), layout, direction=direction, groups=4, saved=True)
            window = {"window": [3, 3], "strides": [2, 2], "pads": [1, 1], "direction": direction}
            yield of_x("pooling", (2, 16, 12, 10), layout, **window, index_type="uint64", index_mode="image")
            yield of_x("pooling", (1, 16, 12, 10), layout, **window, mode="avg")
            adaptive = {"adaptive": True, "mode": "avg", "y": tensor((2, 16, 5, 3), layout)}
            yield of_x("pooling", (2, 16, 12, 10), layout, direction=direction, **adaptive)
    for direction in ("forward", "backward"):
        yield of_x("layernorm", (2, 12, 96), None, direction=direction, saved=True)
        yield of_x("rmsnorm", (1, 96, 3, 12, 10), "NDHWC", direction=direction, axes=[1], activation="silu")
    for direction in ("forward", "backward_data", "backward_weights"):
        yield of_x("linear", (2, 12, 96), None, direction=direction, w=tensor((40, 96)))
    yield of_x("groupnorm", (1, 32, 100), None, "fp32", groups=32)
    yield of_x("reduce", (4, 16, 12, 10), None, op="mean", axes=[2, 3])
    yield of_x("reduce", (4, 16, 12, 10), None, op="add", axes=[0, 2, 3])
    yield of_x("reduce", (4, 16, 12, 10), "NHWC", op="mean", axes=[2, 3])
    yield of_x("reduce", (40, 64), None, "fp32", op="max", axes=[0], indices=True)
