"""A family's invoker gives the solver's own plan wherever its conditions hold, and they hold nearly everywhere."""

import random
from functools import partial
from itertools import islice
from math import prod

import pytest

from hipfind.kernels.device import CPU_FORMS, Device, cpu_target
from hipfind.solvers.families import Family, sizes_of
from hipfind.solvers.families.choices import contenders, fixed_choice, offers
from hipfind.solvers.families.edges import edge_sizes
from hipfind.solvers.families.tracing import scattered_sizes, traced_invoker
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.problem import ProblemError
from hipfind.solvers.registry import all_solvers
from support import model_layers
from support.conv_shapes import random_conv, with_random_epilogue
from support.family_cases import conv, of_x, usual_problems
from support.linear_cases import random_linear
from support.norm_cases import random_batchnorm, random_groupnorm, random_reduce, random_row_norm
from support.pooling_shapes import random_pooling
from support.step_cases import with_random_steps
from support.tools import THOROUGH

DEVICES = [Device(cpu_target(form), 48, "", 2**40, 2**23, "", "any") for form in CPU_FORMS]
DYNAMIC = pytest.mark.parametrize("solver", [each for each in all_solvers() if each.dynamic], ids=lambda each: each.id)


def any_conv(rng):
    problem = random_conv(rng, usual=rng.random() < 0.6)
    return with_random_epilogue(rng, problem) if rng.random() < 0.2 else problem


RANDOM = {
    "conv": any_conv,
    "linear": random_linear,
    "batchnorm": random_batchnorm,
    "groupnorm": random_groupnorm,
    **{name: partial(random_row_norm, name) for name in ("layernorm", "rmsnorm")},
    "pooling": random_pooling,
    "reduce": random_reduce,
}


def members(family, sizes, count):
    for other in islice(scattered_sizes(family, sizes, seed=1), count):
        try:
            yield family.at(other)
        except ProblemError:
            continue


@DYNAMIC
def test_at_any_size_that_meets_the_conditions_the_invoker_is_the_solvers_own(solver):
    rng, compared = random.Random(solver.id), 0
    for device in DEVICES * (20 if THOROUGH else 2):
        problems = (RANDOM[solver.operation](rng) for _ in range(1000))
        if solver.only_fused or (solver.last_resort and solver.steps and rng.random() < 0.5):
            problems = (with_random_steps(rng, each.bare) for each in problems)
        problem = next(
            each
            for each in problems
            if Family.of(each) and not each.unsupported() and not solver.why_inapplicable(each, device)
        )
        family, space = Family.of(problem), solver.space(problem, device)
        drawn = ({name: rng.choice(values) for name, values in space.items()} for _ in range(1000))
        config = next(each for each in drawn if solver.accepts(problem, device, each))
        invoker = traced_invoker(family, sizes_of(problem), device, solver, config)
        edges = [family.at(each) for each in edge_sizes(family, sizes_of(problem), invoker)]
        assert all(invoker.fits(sizes_of(each)) for each in edges)
        for other in (*edges, *members(family, sizes_of(problem), 12)):
            if given := invoker.at(sizes_of(other)):
                plan = solver.plan(other, device, config)
                assert (other.unsupported(), solver.why_inapplicable(other, device), plan.fault(device)) == (None,) * 3
                assert given == plan.invoker(other, device), other.network_config
                compared += 1
    assert compared > 30


@pytest.mark.parametrize("device", DEVICES[1::2], ids=CPU_FORMS[1::2])
def test_one_invoker_covers_every_size_of_a_usual_layer_that_is_not_tiny_or_huge(device):
    for problem in usual_problems():
        family, sizes = Family.of(problem), sizes_of(problem)
        wanted = [
            other
            for other in islice(scattered_sizes(family, sizes), 30)
            if prod(other) < 2**26 and all(other[axis] >= min(sizes[axis], 6) for axis in family.open_axes)
        ]
        if problem.operation == "reduce":  # an innermost kept axis is read in whole vectors, and a split needs rows
            wanted = [other for other in wanted if other[1] % 8 == 0 and prod(other) >= 32 * other[1]]
        for each in {each.solver: each for each in offers(family, problem, device)}.values():
            if not each.solver.last_resort:
                invoker = traced_invoker(family, sizes, device, each.solver, each.config)
                assert [other for other in wanted if not invoker.fits(other)] == [], (each.solver.id, family.key)


@pytest.mark.parametrize("direction", [1, 2, 4])
def test_the_copy_of_an_image_follows_its_size(direction):
    line = "convfp16 -n {} -c 64 -H {} -W {} -k 96 -y 3 -x 3 -p 1 -q 1 -F {}"
    problem, other = (parse_problem(line.format(*sizes, direction)) for sizes in ((4, 56, 56), (3, 37, 301)))
    family, device = Family.of(problem), DEVICES[1]
    copying = next(each for each in offers(family, problem, device) if each.config.get("repack") == 2)
    invoker = traced_invoker(family, sizes_of(problem), device, copying.solver, copying.config)
    assert invoker.at(sizes_of(other)) == copying.solver.plan(other, device, copying.config).invoker(other, device)


def test_the_conditions_end_where_32_bit_indices_do():
    problem, device = of_x("batchnorm", (4, 16, 12, 10), direction="training"), DEVICES[0]
    family = Family.of(problem)
    first = offers(family, problem, device)[0]
    invoker = traced_invoker(family, sizes_of(problem), device, first.solver, first.config)
    assert invoker.fits((2**10, 16, 2**8, 2**8))
    assert not invoker.fits((2**11, 16, 2**8, 2**8))
    assert not invoker.fits((4, 32, 12, 10))


def test_a_fixed_invoker_holds_only_where_the_same_config_would_be_chosen():
    device, fitting = DEVICES[1], 0
    for problem in islice(usual_problems(), 0, None, 3):
        family = Family.of(problem)
        chosen = fixed_choice(family, problem, device)

        def narrow(traced, family=family):
            return fixed_choice(family, traced, device)

        invoker = traced_invoker(family, sizes_of(problem), device, chosen.solver, chosen.config, narrow=narrow)
        for other in members(family, sizes_of(problem), 60):
            if invoker.fits(sizes_of(other)):
                assert fixed_choice(family, other, device).key == chosen.key
                fitting += 1
    assert fitting > 50


def test_the_naive_convolution_is_not_tried_while_another_applies():
    problem = conv((1, 2, 4, 4), (2, 2, 1, 1))
    ranked = offers(Family.of(problem), problem, DEVICES[0])
    assert ranked[-1].solver.id == "conv_naive"
    assert {each.solver.id for each in contenders(ranked)} == {"conv_igemm_dynamic"}


@pytest.mark.parametrize(
    ("layers", "most"),
    [
        (model_layers.vocoder, 10),
        (model_layers.detector, 9),
        (model_layers.decoder, 11),
        (model_layers.mobilenet_training, 17),
    ],
)
def test_a_whole_model_needs_few_binaries(layers, most):
    device = DEVICES[1]
    tried = (each for problem in set(layers()) for each in contenders(offers(Family.of(problem), problem, device)))
    assert len({code_id for each in tried for code_id in each.plan.programs(device)}) <= most
