"""Prints counts from the AMD machine code of what a plain find tries first. It needs no GPU, and times nothing.

Counts are for one pass of the hot loop. A kernel that has none is counted whole, and shows `all` in the column `in`.

  v/a       vector registers, and further accumulators    scr, spill  scratch bytes, and spilled registers
  lds       KiB per block                                 occ         waves per SIMD that fit
  mat, fma  matrix instructions, vector multiply-adds     valu, acc   other vector instructions, accumulator moves
  ldsR, ldsW, ld, st   LDS and global accesses, as count x bytes
  kind      the loads' families: g(lobal), b(uffer), f(lat)
  skip      branches round a load
  early     waits for a load that no matrix instruction has followed (with `all`: trips to memory in series)
  cover     the fewest matrix instructions between a load and its wait
  ldsw      as `early`, for LDS reads
  bank      LDS cycles over conflict-free cycles (only where the addresses can be told)
  cap       per cent of the matrix peak that those cycles leave possible

These are always over the whole kernel:

  stw       wide stores that wait for the last one (gfx9) bperm, dpp  shuffles through LDS, and by DPP
  nan       tests for NaN, as in software bf16 rounding   l2          write-backs of the whole L2
"""

from __future__ import annotations

import argparse
import itertools
import sys
from pathlib import Path

from amdcode.building import build, described_device
from amdcode.isa.choices import LAYERS, config_values, first_choice
from amdcode.isa.counts import Counts, count
from amdcode.listing import Category, disassemble
from hipfind.kernels.device import AMD_ARCHS
from hipfind.kernels.errors import HipfindError

_CATEGORIES = {
    "mat": Category.MATRIX,
    "fma": Category.MULTIPLY_ADD,
    "valu": Category.OTHER_VECTOR,
    "acc": Category.ACCUMULATOR_MOVE,
}
_ACCESSES = {"ldsR": Category.LDS_READ, "ldsW": Category.LDS_WRITE, "ld": Category.LOAD, "st": Category.STORE}


def columns(counts: Counts) -> dict[str, object]:
    def sizes(category: Category) -> str:
        return "+".join(f"{n}x{size}" for size, n in sorted(counts.access_bytes[category].items(), reverse=True)) or "0"

    return {
        "in": "loop" if counts.is_loop else "all",
        "v/a": f"{counts.registers - counts.accumulators}/{counts.accumulators}",
        "scr": counts.scratch_bytes,
        "spill": counts.spilled_registers,
        "lds": round(counts.lds_bytes / 1024),
        "occ": round(counts.waves_per_simd, 1),
        **{title: counts.categories[category] for title, category in _CATEGORIES.items()},
        **{title: sizes(category) for title, category in _ACCESSES.items()},
        "kind": "".join(sorted({name[0] for name in counts.names if "_load" in name} & set("gbf"))) or None,
        "skip": counts.guarded_loads,
        "early": counts.early_waits,
        "cover": counts.cover,
        "ldsw": counts.early_lds_waits,
        "bank": counts.bank_factor and round(counts.bank_factor, 2),
        "cap": counts.lds_cap and round(100 * counts.lds_cap),
        "stw": counts.serial_stores,
        "bperm": counts.anywhere(Category.LDS_SHUFFLE.value),
        "dpp": counts.anywhere(r"_dpp$"),
        "nan": counts.anywhere(r"v_cmp_[ou]_f32"),
        "l2": counts.anywhere(r"buffer_wbl2"),
    }


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layers", nargs="*", help=f"problems in any spelling, or some of {', '.join(LAYERS)}")
    parser.add_argument("--arch", default="gfx942", help=f"one or more of {','.join(AMD_ARCHS)} and so on")
    parser.add_argument("--solver", help="take this solver's first choice")
    parser.add_argument("--set", type=config_values, help="config values to change, such as waves=8; not checked")
    parser.add_argument("--having", type=config_values, help="take the first choice with these, such as pipeline=2")
    parser.add_argument("--every-launch", action="store_true", help="not only the main one")
    parser.add_argument("--clang", action="store_true", help="build with clang 22 and not with hiprtc")
    parser.add_argument("--keep", type=Path, help="a folder for the disassemblies")
    return parser.parse_args()


def main() -> None:
    given = _arguments()
    rows = []
    for arch, (number, layer) in itertools.product(given.arch.split(","), enumerate(given.layers or LAYERS, 1)):
        device, label = described_device(arch, given.clang), layer if layer in LAYERS else f"problem{number}"
        choice = first_choice(layer, device, given.solver, given.set, given.having)
        for step in choice.steps if given.every_launch else [choice.main_step]:
            code = build(step.program, device)
            if given.keep:
                given.keep.mkdir(parents=True, exist_ok=True)
                (given.keep / f"{label}.{step.kernel}.{arch}.s").write_text(disassemble(code, step.kernel))
            config = f"{choice.solver}:{','.join(map(str, choice.config.values()))}"
            counted = columns(count(step, code, device.target))
            rows.append({"layer": label, "arch": arch, **counted, "kernel": step.kernel, "config": config})
    table = [list(rows[0]), *(["-" if cell is None else str(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print(" ".join(map(str.ljust, line, widths)).rstrip())


if __name__ == "__main__":
    try:
        main()
    except HipfindError as error:
        sys.exit(str(error))
