"""Each op's shapes, and how they are shared out among processes."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_ck_moe.bench.ops.shapes import Batched, Flatmm, Gemms, OpShape, Rows, SmoothQuant, Softmax, Sort

# N and K of the two GEMMs of an expert.
DEEPSEEK_UP, DEEPSEEK_DOWN, QWEN_UP, QWEN_DOWN = (4096, 7168), (7168, 2048), (1536, 2048), (2048, 768)

FLATMM = [
    Flatmm(Rows(8, 1, 8, empty=1), 1024, 512),
    Flatmm(Rows(16, 1, 16, empty=2), *QWEN_DOWN),
    Flatmm(Rows(32, 1, 32, empty=4), *QWEN_UP),
    Flatmm(Rows(8, 1, 32, empty=1), *DEEPSEEK_UP),
    Flatmm(Rows(32, 1, 16, empty=4), *DEEPSEEK_DOWN),
    Flatmm(Rows(32, 1, 32, empty=4), *DEEPSEEK_UP),
    Flatmm(Rows(8, 128, 256), *DEEPSEEK_DOWN),
    Flatmm(Rows(16, 1024, 2048), *QWEN_UP),
    Flatmm(Rows(8, 1024, 1536), *DEEPSEEK_UP),
    Flatmm(Rows(8, 3072, 4096), *DEEPSEEK_DOWN),
    Flatmm(Rows(4, 6144, 8192), *DEEPSEEK_UP),
    Flatmm(Rows(32, 1, 32, empty=4), *QWEN_UP, "bf16"),
    Flatmm(Rows(8, 1024, 1536), *DEEPSEEK_DOWN, "bf16"),
]

# Hidden and intermediate sizes.
DEEPSEEK, QWEN_30B, QWEN_235B = (7168, 2048), (2048, 768), (4096, 1536)

BATCHED = [
    Batched(Rows(4, 1, 4), 256, *QWEN_30B, "fp8"),
    Batched(Rows(32, 1, 16, empty=4), 256, *QWEN_30B, "fp8"),
    Batched(Rows(16, 16, 64), 1024, *QWEN_235B, "fp8"),
    Batched(Rows(8, 1, 32, empty=1), 2048, *DEEPSEEK, "fp8"),
    Batched(Rows(8, 128, 384), 1024, *DEEPSEEK, "fp8"),
    Batched(Rows(8, 1, 8, empty=1), 256, *QWEN_30B, "bf16"),
    Batched(Rows(32, 16, 64), 512, *QWEN_30B, "bf16"),
    Batched(Rows(4, 1, 32), 2048, *DEEPSEEK, "bf16"),
    Batched(Rows(8, 128, 384), 1024, *QWEN_235B, "bf16"),
]


def _uneven(groups: int, most_rows: int, widest: int, step: int = 64) -> list[tuple[int, int, int]]:
    """Any M, with N and K multiples of `step`."""
    draw = random.Random(0)
    widths = range(step, widest + 1, step)
    return [(draw.randint(1, most_rows), draw.choice(widths), draw.choice(widths)) for _ in range(groups)]


def _experts(rows: Rows, n: int, k: int, kind: str) -> Gemms:
    return Gemms(f"{rows.groups} of {rows.fewest}-{rows.most}x{n}x{k}", kind, [(m, n, k) for m in rows.counts])


SMALL, LARGE, OTHER = "64 small groups", "a few large groups", "others"
LARGE_GROUPS = [(4096, 4096, 4096), (2048, 7168, 2048), (3000, 2048, 4096), (1024, 4096, 7168)]

FLATMM_LIST = [
    Gemms("2 to 16x256x256", OTHER, _uneven(2, 16, 256)),
    Gemms("8 to 32x1024x1024", OTHER, _uneven(8, 32, 1024)),
    Gemms("64 to 32x1024x1024", SMALL, _uneven(64, 32, 1024)),
    Gemms("64 to 256x1024x1024", SMALL, _uneven(64, 256, 1024)),
    _experts(Rows(16, 1, 32), *QWEN_UP, OTHER),
    _experts(Rows(4, 1, 32), *DEEPSEEK_UP, OTHER),
    _experts(Rows(8, 128, 256), *QWEN_DOWN, OTHER),
    Gemms("4 large", LARGE, LARGE_GROUPS),
]

GROUPED_GEMM = [
    Gemms("2 to 16x128x128", OTHER, _uneven(2, 16, 128, step=16)),
    Gemms("8 to 64x256x256", OTHER, _uneven(8, 64, 256, step=16)),
    Gemms("64 to 128x512x512", SMALL, _uneven(64, 128, 512), layout="rr"),
    Gemms("64 to 256x1024x1024", SMALL, _uneven(64, 256, 1024)),
    Gemms("64 to 256x1024x1024", SMALL, _uneven(64, 256, 1024), "fp8"),
    Gemms("64 to 256x1024x1024", SMALL, _uneven(64, 256, 1024), persistent=True),
    Gemms("4 deep", OTHER, [(16, 256, 32768), (64, 128, 65536), (128, 128, 16384), (32, 512, 16384)]),
    *(Gemms("4 large", LARGE, LARGE_GROUPS, layout=layout) for layout in ("rr", "rc", "cr", "cc")),
    Gemms("4 large", LARGE, LARGE_GROUPS, "fp8"),
    Gemms("4 large", LARGE, LARGE_GROUPS, persistent=True),
]

SOFTMAX = [
    Softmax((8, 128), "fp32"),
    Softmax((1024, 1024), "bf16"),
    Softmax((1 << 20, 8), "fp32"),
    Softmax((65536, 197), "bf16"),
    Softmax((1 << 19, 128), "bf16"),
    Softmax((32768, 1024), "fp32"),
    Softmax((16384, 4096), "bf16"),
    Softmax((8192, 4099), "fp32"),
    Softmax((4096, 16384), "bf16"),
    Softmax((1024, 32000), "fp32"),
    Softmax((1024, 50257), "bf16"),
    Softmax((1, 128256), "fp32"),
    Softmax((256, 151936), "bf16"),
    Softmax((4, 1 << 22), "fp32"),
    Softmax((1, 1 << 24), "bf16"),
    Softmax((4096, 4096), "fp32", (0,)),
    Softmax((64, 256, 1024), "bf16", (1,)),
    Softmax((32, 64, 32, 128), "fp32", (1, 3)),
]

SORT = [
    Sort(1, 8, 128, 16),
    Sort(16, 8, 128, 16),
    Sort(64, 8, 256, 16),
    Sort(256, 2, 8, 64),
    Sort(256, 8, 128, 32),
    Sort(1024, 10, 512, 32),
    Sort(4096, 8, 128, 128),
    Sort(16384, 8, 256, 128),
]

SMOOTH_QUANT = [
    SmoothQuant(1, 2048),
    SmoothQuant(64, 4096),
    SmoothQuant(1024, 2880),
    SmoothQuant(4096, 7168),
    SmoothQuant(16384, 4096),
    SmoothQuant(16, 2048, 128, 8),
    SmoothQuant(256, 4096, 8, 2),
    SmoothQuant(4096, 2048, 128, 8),
]


class Op(NamedTuple):
    trial: str  # "module.function" in this package, which sets up a shape's two sides
    shapes: Sequence[OpShape]
    effort: int  # its share of the processes, which is roughly its share of the compiling
    shuffles: bool = False  # Our side holds weights of its own. Otherwise the two share their inputs.


OPS = {
    "flatmm-contiguous": Op("flatmm.contiguous", FLATMM, 4, shuffles=True),
    "flatmm-masked": Op("flatmm.masked", [replace(shape, masked=True) for shape in FLATMM], 4, shuffles=True),
    "flatmm-list": Op("gemms.flatmm_list", FLATMM_LIST, 1, shuffles=True),
    "batched": Op("batched.batched", BATCHED + [replace(each, best_peer=True) for each in BATCHED], 5, shuffles=True),
    "grouped-gemm": Op("gemms.grouped_gemm", GROUPED_GEMM, 2),
    "softmax": Op("rowwise.softmax", SOFTMAX, 1),
    "sort": Op("sort.sort", SORT, 1),
    "smooth-quant": Op("rowwise.smooth_quant", SMOOTH_QUANT, 1),
}
_SHAPES_PER_PROCESS = 3  # With fewer, its imports would cost more than it saves.
_MOST_PROCESSES = 16


@dataclass(frozen=True)
class OpJob:
    """The work of one process. It has a single op, so that a kernel that faults costs no other op its cells."""

    op: str
    cells: Sequence[OpShape]


def find_jobs(asked: str, match: str, processes: int) -> list[OpJob]:
    """For the ops named in `asked`, the shapes with `match` in their name. Raises ValueError with the cause."""
    chosen: dict[str, list[OpShape]] = {}
    for word in (word.strip() for word in asked.split(",")):
        if word != "all" and word not in OPS:
            raise ValueError(f"--op takes all, {', '.join(OPS)}, not {word!r}")
        for op in OPS if word == "all" else [word]:
            if shapes := [shape for shape in OPS[op].shapes if match in shape.name]:
                chosen[op] = shapes
    if not chosen:
        raise ValueError(f"--match: no shape of {asked} has {match!r} in its name")
    counts = dict.fromkeys(chosen, 1)
    for _ in range(min(processes, _MOST_PROCESSES) - len(chosen)):
        if crowded := [op for op, shapes in chosen.items() if len(shapes) > _SHAPES_PER_PROCESS * counts[op]]:
            counts[max(crowded, key=lambda op: OPS[op].effort / counts[op])] += 1
    return [OpJob(op, chosen[op][first::count]) for op, count in counts.items() for first in range(count)]
