"""The weight gradient, with TMA."""

from __future__ import annotations

from functools import lru_cache
from itertools import product
from math import prod
from operator import itemgetter

from hipfind.kernels.build import SOURCE_ROOT, BuildParams, Program
from hipfind.kernels.device import Device
from hipfind.solvers import roofline
from hipfind.solvers.common import tma
from hipfind.solvers.common.pipeline import TiledLaunch, TiledSolver
from hipfind.solvers.common.shape import even_share
from hipfind.solvers.common.tiling import best_of_each
from hipfind.solvers.common.tma import BARRIER_BYTES, MOST_SPAN, MOST_SUMS, PANEL, ROW_BYTES, THREADS, tensor_map
from hipfind.solvers.conv.geometry import Geometry
from hipfind.solvers.conv.problem import ConvProblem
from hipfind.solvers.conv.tma import common
from hipfind.solvers.plan import Plan, Step, Workspace, ceil_div, tensor_arg
from hipfind.solvers.solver import Config, Space, points

_FILE = SOURCE_ROOT / "conv" / "tma_weights.hip"
_AXES = (4, 3, 2, 0)
_SUM_THREADS = 256
_LEAST_BUFFERS, _MOST_BUFFERS = 3, 12
_BOX_CYCLES = 120
_LEAST_GROUP_CHANNELS = 32


class ConvTmaWeights(TiledSolver[ConvProblem]):
    """The weight gradient in blocks that load with TMA, for 16-bit tensors with channels last.

    A tile is twice `slabs` x 64 of x's channels and taps by `columns` of dy's channels, and sums `rows` pixels at a
    time. `fill` splits the pixels until so many quarters of the compute units have a block, and 0 never splits them.
    """

    id = "conv_boxes_weights"
    version = 2
    operation = "conv"
    files = (_FILE,)

    def reject(self, problem: ConvProblem, device: Device) -> str | None:
        g = problem.geometry
        if g.direction != "backward_weights":
            return "it computes the weight gradient only"
        if g.groups > 1 and min(g.c_per_group, g.k_per_group) < _LEAST_GROUP_CHANNELS:
            return f"a group must have at least {_LEAST_GROUP_CHANNELS} channels"
        if g.w.span >= 2**31:
            return "its places cannot be counted in 31 bits"
        return common.why_not(problem, device)

    def space(self, problem: ConvProblem, device: Device) -> Space:
        return {"slabs": (1, 2), "columns": range(16, 257, 16), "rows": (32, 64, 128), "fill": (0, 2, 4, 8)}

    def _launch(self, problem: ConvProblem, device: Device, config: Config) -> _WeightsLaunch:
        return _WeightsLaunch(problem, device, config)

    def shortlist(self, problem: ConvProblem, device: Device) -> list[Config]:
        ranked = self._ranked(problem, device, points(self.space(problem, device)))
        return best_of_each(ranked, itemgetter("slabs", "columns"), 4)

    def plan(self, problem: ConvProblem, device: Device, config: Config) -> Plan:
        launch, workspace = _WeightsLaunch(problem, device, config), Workspace()
        g, program = launch.geometry, Program(_FILE, launch.build_params)
        out = workspace.take(launch.partial_bytes) if launch.splits > 1 else tensor_arg(g.w_name)
        maps = (tensor_map(g.x, _AXES, launch.box, _steps(g)), tensor_map(g.y, _AXES, launch.box))
        inputs = [tensor_arg(g.x_name), tensor_arg(g.y_name)]
        args = [*inputs, out, *inputs]  # the first two become the tensor maps
        sizes = ((launch.tiles * launch.splits,), THREADS, args, launch.buffers * launch.buffer_bytes + BARRIER_BYTES)
        steps = [Step(program, "conv_boxes_weights", *sizes, tensor_maps=maps)]
        if launch.splits > 1:
            blocks = launch.tiles * launch.tile_sums // 4 * launch.teams // _SUM_THREADS
            steps.append(Step(program, "sum_splits", (blocks,), _SUM_THREADS, [out, tensor_arg(g.w_name), *inputs]))
        return Plan(steps, workspace.size_bytes)


def _steps(g: Geometry) -> tuple[int, ...]:
    return *g.strides[::-1], 1


@lru_cache(maxsize=256)
def _covering(g: Geometry, rows: int) -> tuple[Geometry, tuple[int, ...], int]:
    """The geometry as the kernel sees it, the box of exactly so many pixels that wastes the fewest, and its count."""
    g = common.flattened(g)
    lengths, powers = [g.y.lengths[axis] for axis in _AXES], [2**bits for bits in reversed(range(rows.bit_length()))]
    choices = [[size for size in powers if size * step <= MOST_SPAN] for step in _steps(g)]
    counts = {sizes: prod(map(ceil_div, lengths, sizes)) for sizes in product(*choices) if prod(sizes) == rows}
    return g, *min(counts.items(), key=itemgetter(1))


class _WeightsLaunch(TiledLaunch[ConvProblem]):
    def __init__(self, problem: ConvProblem, device: Device, config: Config) -> None:
        super().__init__(problem, device, config)
        g, tile_panels, columns = problem.geometry, 2 * config["slabs"], config["columns"]
        self.geometry, self.box, self.boxes = _covering(g, config["rows"])
        self.panels = g.taps * ceil_div(g.c_per_group, PANEL)
        self.tiles = ceil_div(self.panels, tile_panels) * ceil_div(g.k_per_group, columns) * g.groups
        self.tile_sums = tile_panels * PANEL * columns
        self.buffer_bytes = (tile_panels + ceil_div(columns, PANEL)) * config["rows"] * ROW_BYTES
        self.buffers = min((device.target.lds_bytes - BARRIER_BYTES) // self.buffer_bytes, _MOST_BUFFERS)
        self.splits = self._splits_at(config["fill"])
        self.partial_bytes = 4 * self.tiles * self.splits * self.tile_sums

    def misfit(self) -> str | None:
        config, columns = self.config, self.config["columns"]
        if columns != even_share(self.geometry.k_per_group, columns, 16):
            return "a narrower product needs no more tiles"
        if config["slabs"] * columns > MOST_SUMS or (config["slabs"] > 1 and self.panels <= 2):
            return "its tile does not suit the registers or the channels"
        if self.buffers < _LEAST_BUFFERS:
            return "its boxes do not fit"
        if config["fill"] and self.splits == self._splits_at(config["fill"] // 4 * 2):
            return "it splits the pixels no further than a lower fill"
        return None

    def _splits_at(self, fill: int) -> int:
        return max(1, min(fill * self.device.compute_units // 4 // self.tiles, self.boxes // 2))

    @property
    def teams(self) -> int:
        """How many threads share each four sums of the second launch, so that it fills the GPU."""
        threads, wanted = self.tiles * self.tile_sums // 4, 1024 * self.device.compute_units
        return next((count for count in (8, 4, 2) if 2 * count <= self.splits and threads * count <= wanted), 1)

    def time_us(self) -> float:
        config, device, blocks = self.config, self.device, self.tiles * self.splits
        multiplying = config["rows"] // 16 * 2 * config["slabs"] * tma.product_cycles(config["columns"])
        running, trips = min(blocks, device.compute_units), 1 / (self.buffers - 1.5)
        per_box = tma.busy_cycles(device, running, multiplying, self.buffer_bytes, trips) + _BOX_CYCLES
        writing = self.tile_sums / (5 if self.splits > 1 else 4)
        cycles = tma.START_CYCLES + ceil_div(self.boxes, self.splits) * per_box + writing
        main_us = tma.launch_us(device, ceil_div(blocks, device.compute_units) * cycles, self.problem.moved_bytes)
        summing_us = 0.6 * roofline.LAUNCH_US + 2 * roofline.memory_us(device, self.partial_bytes)
        return main_us + (self.splits > 1) * summing_us

    @property
    def build_params(self) -> BuildParams:
        g, tables, overhangs = self.geometry, [], False
        for axis, size, step in zip(_AXES, self.box, _steps(g), strict=True):
            pad, dilation, taps = (g.pads[axis - 2], g.dilations[axis - 2], g.w.lengths[axis]) if axis else (0, 0, 1)
            tables += [size, ceil_div(g.y.lengths[axis], size), step, -pad, dilation, taps]
            # Whether a box has pixels beyond dy, which some tap still pairs with an element of x.
            overhangs |= g.y.lengths[axis] % size > 0 and g.y.lengths[axis] * step - pad < g.x.lengths[axis]
        return BuildParams(
            T=self.problem.dtype,
            PANELS=self.config["slabs"],
            PRODUCT_COLUMNS=self.config["columns"],
            FIRST_MN_MAJOR=True,
            SECOND_MN_MAJOR=True,
            C_PER_GROUP=g.c_per_group,
            K_PER_GROUP=g.k_per_group,
            GROUPS=g.groups,
            TAPS=g.taps,
            AXES=tuple(tables),
            CONVOLUTION=g.fields,
            GUARDED=overhangs,
            BOX_ROWS=self.config["rows"],
            BOXES=self.boxes,
            BUFFERS=self.buffers,
            SPLITS=self.splits,
            SUM_THREADS=_SUM_THREADS,
            TEAMS=self.teams,
        )
