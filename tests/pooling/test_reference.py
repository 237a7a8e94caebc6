"""The float64 reference against the definition, written out as loops."""

import itertools
import random
from types import SimpleNamespace

import numpy as np

from hipfind.solvers.operations import reference_for
from support.pooling_shapes import random_pooling


def by_loops(problem, given):
    sizes, backward = problem.x.lengths[2:], problem.direction == "backward"
    results = {name: np.zeros(t.lengths) for name, (t, access) in problem.operands.items() if access == "out"}
    for n, c, *output in np.ndindex(problem.y.lengths):
        window, padded = [], 0
        for number, tap in enumerate(itertools.product(*map(range, problem.window))):
            at = [o * s - p + t for o, s, p, t in zip(output, problem.strides, problem.pads, tap, strict=True)]
            padded += all(a < size + pad for a, size, pad in zip(at, sizes, problem.pads, strict=True))
            if all(0 <= a < size for a, size in zip(at, sizes, strict=True)):
                window.append(
                    ((n, c, *at), np.ravel_multi_index(at, sizes) if problem.index_mode == "image" else number)
                )
        here, divisor = (n, c, *output), {"avg_in": problem.taps, "avg_padded": padded}.get(problem.mode, len(window))
        if backward:
            for at, index in window:
                share = index == given["indices"][here] if problem.mode == "max" else 1 / divisor
                results["dx"][at] += given["dy"][here] * share
        elif problem.mode == "max":
            at, index = max(window, key=lambda pair: given["x"][pair[0]])
            results["y"][here] = given["x"][at]
            if problem.index_type:
                results["indices"][here] = index
        else:
            results["y"][here] = sum(given["x"][at] for at, _ in window) / divisor
    return results


def test_any_selection_matches_the_definition():
    rng, values = random.Random(1), np.random.default_rng(1)
    problems = (random_pooling(rng, large=rng.random() < 0.2) for _ in itertools.count())
    for problem in itertools.islice((each for each in problems if each.flops < 3000), 80):
        reference = reference_for(problem)
        given = {name: values.integers(-3, 3, tensor.lengths) * 1.0 for name, (tensor, _) in problem.operands.items()}
        if "indices" in given:
            chosen = reference.contents("indices")
            given["indices"] = values.integers(0, problem.taps, problem.y.lengths) if chosen is None else chosen
        inputs = SimpleNamespace(take=lambda name, selection, given=given: given[name][np.ix_(*selection)] * 1.0)
        for name, right in by_loops(problem, given).items():
            some = tuple(np.unique(values.integers(0, length, 3)) for length in right.shape)
            for selection in (tuple(map(np.arange, right.shape)), some):
                found = reference.expected(name, selection, inputs).values
                np.testing.assert_allclose(found, right[np.ix_(*selection)], atol=1e-12, err_msg=problem.network_config)
