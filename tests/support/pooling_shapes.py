"""Random small pooling problems."""

from hipfind.kernels.tensor import Tensor, channels_last
from hipfind.solvers.pooling.padding import PAD_MODES
from hipfind.solvers.pooling.problem import DATA_TYPES, INDEX_TYPES, PoolingProblem, output_sizes


def random_pooling(rng, packed=True, large=False, direction=None):
    """`rng` is a random.Random. Tensors that are not `packed` get gaps and layouts of their own."""
    axes = rng.choice([2, 2, 3])
    sizes = [rng.choice([1, 2, 5, 7, 8, 12, 16, 19, 24] if axes == 2 else [1, 3, 4, 5, 8]) for _ in range(axes)]
    window = [rng.choice([size, size, size // 2 + 1, size + 1] if large else [1, 2, 3, 3, 4]) for size in sizes]
    pads = [
        max(rng.choice([0, 0, taps // 2, taps - 1]), (taps - size + 1) // 2)
        for size, taps in zip(sizes, window, strict=True)
    ]
    strides = [rng.choice([1, 2, 2, 3, taps]) for taps in window]
    outputs = output_sizes(sizes, window, pads, strides, rng.choice(PAD_MODES))
    leading, dtype = (rng.randint(1, 3), rng.choice([1, 2, 3, 6, 8, 24])), rng.choice(DATA_TYPES)
    layouts = [None, channels_last(axes + 2)]
    shared = rng.choice(layouts)

    def tensor(lengths):
        if packed:
            return Tensor.packed(lengths, dtype, shared)
        roomy = Tensor.packed([length + rng.choice([0, 0, 1, 8]) for length in lengths], dtype, rng.choice(layouts))
        return Tensor(lengths, roomy.strides, dtype)

    direction = direction or rng.choice(["forward", "backward"])
    mode = rng.choice(["max", "max", "avg", "avg_in", "avg_padded"])
    indexed = mode == "max" and (direction == "backward" or rng.random() < 0.6)
    x, y = tensor((*leading, *sizes)), tensor((*leading, *outputs))
    while True:
        indices = (rng.choice(INDEX_TYPES), rng.choice(["mask", "image"])) if indexed else ()
        problem = PoolingProblem(direction, mode, x, y, tuple(window), tuple(pads), tuple(strides), *indices)
        if problem.unsupported() is None:
            return problem


def random_adaptive_pooling(rng):
    """An axis may shrink, stay or grow."""
    problem = random_pooling(rng, packed=rng.random() < 0.7)
    outputs = [rng.choice([1, 2, 3, 7, size]) for size in problem.x.lengths[2:]]
    y = Tensor.packed((*problem.y.lengths[:2], *outputs), problem.dtype, problem.y.layout)
    indices = {"index_type": INDEX_TYPES[-1], "index_mode": "image"} if problem.index_type else {}
    mode = "max" if problem.mode == "max" else "avg"
    return PoolingProblem(problem.direction, mode, problem.x, y, adaptive=True, **indices)
