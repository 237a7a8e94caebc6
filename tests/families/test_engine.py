"""Finding, storing and serving variants."""

import pytest

from hipfind.engine.engine import Engine
from hipfind.engine.settings import Settings
from hipfind.solvers.families import Family, sizes_of
from support.family_cases import conv, of_x


def opened(db):
    return Engine(Settings(db=str(db), device="cpu", background=False))


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with opened(tmp_path_factory.mktemp("families") / "perf.db") as engine:
        yield engine


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    "problem",
    [
        conv((1, 64, 1, 40), (16, 64, 1, 7), dtype="fp32", pads=[0, 3], bias=True),
        of_x("batchnorm", (4, 16, 12, 10), direction="training"),
        of_x("groupnorm", (2, 32, 12, 10), "NHWC", groups=4),
        of_x("pooling", (2, 16, 12, 10), window=[3, 3], strides=[2, 2]),
        of_x("reduce", (4, 16, 12, 10), None, op="mean", axes=[2, 3]),
    ],
    ids=lambda problem: problem.operation,
)
def test_a_found_variant_is_stored_with_its_code_and_not_found_twice(engine, problem, fixed):
    variant = engine.families.find(problem, fixed=fixed)
    assert (variant.sizes, variant.fixed) == (sizes_of(problem), fixed)
    assert variant.fits((*variant.sizes[:-1], variant.sizes[-1] + 1))
    assert variant in engine.families.stored(Family.of(problem))
    assert list(engine.families.codes(variant)) == variant.code_ids
    assert engine.families.find(problem, fixed=fixed) == variant
