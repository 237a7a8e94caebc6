"""The layers whose machine code is read, and the launch of each that matters."""

from __future__ import annotations

from typing import NamedTuple

from hipfind.kernels.device import Device
from hipfind.kernels.errors import HipfindError
from hipfind.solvers.find import FindOptions, shortlist
from hipfind.solvers.parse import parse_problem
from hipfind.solvers.plan import Step
from hipfind.solvers.solver import Config

NHWC = "--in_layout NHWC --fil_layout NHWC --out_layout NHWC"
_3X3, _7X7 = "-y 3 -x 3 -p 1 -q 1", "-y 7 -x 7 -p 3 -q 3"
LAYERS = {
    "nhwc-c64": f"convfp16 -n 128 -c 64 -H 56 -W 56 -k 64 {_3X3} {NHWC} -F 1",
    "nhwc-c256": f"convfp16 -n 128 -c 256 -H 14 -W 14 -k 256 {_3X3} {NHWC} -F 1",
    "nhwc-bf16": f"convbfp16 -n 1 -c 512 -H 128 -W 128 -k 512 {_3X3} {NHWC} -F 1",
    "nhwc-bwd": f"convfp16 -n 128 -c 128 -H 28 -W 28 -k 128 {_3X3} {NHWC} -F 2",
    "nhwc-wrw": f"convfp16 -n 128 -c 128 -H 28 -W 28 -k 128 {_3X3} {NHWC} -F 4",
    "nchw-c64": f"convfp16 -n 128 -c 64 -H 56 -W 56 -k 64 {_3X3} -F 1",
    "nchw-c128": f"convbfp16 -n 1 -c 128 -H 512 -W 512 -k 128 {_3X3} -F 1",
    "nchw-wrw": f"convfp16 -n 32 -c 64 -H 56 -W 56 -k 64 {_3X3} -F 4",
    "nchw-bf16": f"convbfp16 -n 2 -c 320 -H 64 -W 64 -k 320 {_3X3} -F 1",
    "fp32": f"conv -n 32 -c 128 -H 28 -W 28 -k 128 {_3X3} -F 1",
    "video": f"convbfp16 -n 1 -c 96 --in_d 6 -H 240 -W 416 -k 96 --fil_d 3 {_3X3} --spatial_dim 3 -F 1",
    "audio": "convfp16 -n 1 -c 128 -H 1 -W 16384 -k 128 -y 1 -x 7 -q 9 -j 3 -F 1",
    "audio-up": "convfp16 -n 1 -c 256 -H 1 -W 2048 -k 128 -y 1 -x 16 -q 4 -v 8 -m trans -F 1",
    "image-up": "convfp16 -n 2 -c 256 -H 64 -W 64 -k 128 -y 4 -x 4 -p 1 -q 1 -u 2 -v 2 -m trans -F 1",
    "stem": f"convfp16 -n 128 -c 3 -H 224 -W 224 -k 64 {_7X7} -u 2 -v 2 -F 1",
    "grouped": f"convfp16 -n 128 -c 256 -H 28 -W 28 -k 256 {_3X3} {NHWC} -g 32 -F 1",
    "dw3-nhwc": f"convfp16 -n 128 -c 144 -H 56 -W 56 -k 144 {_3X3} {NHWC} -g 144 -F 1",
    "dw7-bf16": f"convbfp16 -n 64 -c 96 -H 56 -W 56 -k 96 {_7X7} -g 96 -F 1",
    "bn-nchw": "bnormfp16 -n 128 -c 64 -H 112 -W 112 -m 1 --forw 1 -b 0 -s 1 -r 1 --layout NCHW",
    "bn-nhwc": "bnormfp16 -n 128 -c 512 -H 28 -W 28 -m 1 --forw 1 -b 0 -s 1 -r 1 --layout NHWC",
    "gn-nchw": "groupnormbfp16 -n 2 -c 320 -D 0 -H 128 -W 128 -g 32",
    "layernorm": '{"operation": "layernorm", "x": {"lengths": [12608, 768], "dtype": "bf16"}}',
    "maxpool": "poolfp16 --input 128x64x112x112,NHWC -y 3 -x 3 -p 1 -q 1 -v 2 -u 2 -m max -F 1",
    "reduce": "reducefp16 -D 65536,1024 -R 1 -O 7 -I 0",
}
"""One of each kind in the benchmark suites, and the layers of image, video and audio decoders."""
_HELPER_KERNELS = {"pack_weights", "repack", "transpose", "transform", "clear_counters"}


class Choice(NamedTuple):
    solver: str
    config: Config
    steps: list[Step]

    @property
    def main_step(self) -> Step:
        """The first launch that does more than move data or clear it."""
        return next(step for step in self.steps if step.kernel not in _HELPER_KERNELS and not step.prepares)


def config_values(text: str) -> dict[str, int]:
    """From a text such as `waves=8,waves_n=2`."""
    return {name: int(value) for name, value in (pair.split("=") for pair in text.split(",") if pair)}


def first_choice(
    layer: str,
    device: Device,
    solver_id: str | None = None,
    changes: Config | None = None,
    having: Config | None = None,
) -> Choice:
    """What a plain find tries first for a layer's name or a problem's spelling.

    Only configs with the values of `having` count. `changes` are not checked.
    """
    problem = parse_problem(LAYERS.get(layer, layer))
    listed = shortlist(problem, device, FindOptions())[0]
    candidates = (each for each in listed if (having or {}).items() <= each.config.items())
    first = next((each for each in candidates if solver_id in (None, each.solver.id)), None)
    if first is None:
        raise HipfindError(f"{solver_id or 'every solver'} offers nothing for {layer} on {device.target.arch}")
    config = {name: (changes or {}).get(name, value) for name, value in first.config.items()}
    return Choice(first.solver.id, config, list(first.solver.plan(problem, device, config).steps))
