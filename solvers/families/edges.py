"""The other sizes at which a family's invoker is verified. None has many more elements than the problem itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod

from hipfind.solvers.families.family import Family, Sizes
from hipfind.solvers.families.invoker import FamilyInvoker

_CHEAP_ELEMENTS = 2**16
"""An x of this size costs a GPU next to nothing to verify."""
_MOST_STEPS = 20


def edge_sizes(family: Family, sizes: Sizes, invoker: FamilyInvoker) -> list[Sizes]:
    """The smallest that the conditions allow, one with odd and unequal lengths, and one with other grids."""
    smallest = _smallest(family, sizes, invoker)
    odd = _odd(family, smallest, invoker)
    edges = [smallest, odd]
    seen = [_grids(invoker, each) for each in (sizes, *edges)]

    def merit(other: Sizes) -> tuple[int, int]:
        """How many sides of its grids are as at none of the other sizes. Then the largest that is still cheap."""
        grids, elements = _grids(invoker, other), prod(other)
        news = sum(all(blocks != each[at] for each in seen) for at, blocks in enumerate(grids))
        return news, elements if elements <= _CHEAP_ELEMENTS else -elements

    if others := list(_grown(family, odd, invoker, max(prod(sizes), min(_CHEAP_ELEMENTS, 2 * prod(sizes))))):
        edges.append(max(others, key=merit))
    return [each for each in dict.fromkeys(edges) if each != sizes]


def _with(sizes: Sizes, axis: int, length: int) -> Sizes:
    return (*sizes[:axis], length, *sizes[axis + 1 :])


def _shrunk(sizes: Sizes, axis: int, fits: Callable[[Sizes], bool]) -> Sizes:
    """A condition may ask for a multiple, so powers of two are tried before the least length is closed in on."""
    tried = (length for length in (2, 3, 4, *(2**bits for bits in range(3, 48))) if length < sizes[axis])
    high = next((length for length in tried if fits(_with(sizes, axis, length))), sizes[axis])
    low = high // 2
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(_with(sizes, axis, middle)) else (middle, high)
    return _with(sizes, axis, high)


def _smallest(family: Family, sizes: Sizes, invoker: FamilyInvoker) -> Sizes:
    for axis in family.open_axes:
        sizes = _shrunk(sizes, axis, invoker.fits)
    return sizes


def _odd(family: Family, sizes: Sizes, invoker: FamilyInvoker) -> Sizes:
    """An axis that cannot be odd is just made longer."""
    for place, axis in enumerate(family.open_axes):
        first = (sizes[axis] | 1) + 2 * place
        lengths = (first, first + 2, 3 * sizes[axis])
        sizes = next(filter(invoker.fits, (_with(sizes, axis, length) for length in lengths)), sizes)
    return sizes


def _grown(family: Family, sizes: Sizes, invoker: FamilyInvoker, most_elements: int) -> Iterator[Sizes]:
    """Ever larger sizes. The axes take turns, the last one first."""
    for axis in (family.open_axes[::-1] * _MOST_STEPS)[:_MOST_STEPS]:
        tried = (_with(sizes, axis, length) for length in (2 * sizes[axis] + 1, 3 * sizes[axis]))
        if larger := next((each for each in tried if prod(each) <= most_elements and invoker.fits(each)), None):
            yield (sizes := larger)


def _grids(invoker: FamilyInvoker, sizes: Sizes) -> list[int]:
    """Of each side of each launch's grid, whether it has one block or several."""
    return [min(blocks, 2) for blocks in invoker.grid_sides(sizes)]
