"""GPUs by name. The plugin and its tables go by architecture and size, so a name only has to lead to those."""

import functools
import re
from dataclasses import dataclass

# The bytes of shared memory that one block may use.
_SHARED_MEMORY = {
    "sm75": 65_536,
    "sm80": 166_912,
    "sm86": 101_376,
    "sm89": 101_376,
    "sm90": 232_448,
    "sm100": 232_448,
    "sm120": 101_376,
    "gfx942": 65_536,
}
# Spelled as in the names of tables: the architecture, and the count of multiprocessors.
_KEYS = {
    **dict.fromkeys(("H100", "H200", "GH200", "H800"), "sm90x132"),
    **dict.fromkeys(("H100 PCIe", "H800 PCIe"), "sm90x114"),
    "H20": "sm90x78",
    **dict.fromkeys(("A100", "A800"), "sm80x108"),
    "A10": "sm86x72",
    "A10G": "sm86x80",
    "L4": "sm89x58",
    **dict.fromkeys(("L40", "L40S"), "sm89x142"),
    "RTX 4090": "sm89x128",
    "RTX 5090": "sm120x170",
    "RTX PRO 6000": "sm120x188",
    "B200": "sm100x148",
    "T4": "sm75x40",
    **dict.fromkeys(("MI300X", "MI325X"), "gfx942x304"),
}
_KEY = re.compile(rf"({'|'.join(_SHARED_MEMORY)})x([1-9][0-9]{{0,3}})")
ASSUMED = "H100"


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str
    processors: int
    shared_memory: int
    source: str  # "named", "found" or "assumed"

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")


def named_gpu(name: str, source: str = "named") -> Gpu:
    """Whole words count, so that an H20 is no H200, and the name with the most of them wins."""
    words = _words(name)
    matches = sorted((known for known in _KEYS if _words(known) <= words), key=len, reverse=True)
    if matches and "mig" not in words and all(_words(other) <= _words(matches[0]) for other in matches):
        name, key = matches[0], _KEYS[matches[0]]
    else:
        key = name.strip().lower()
    if not (match := _KEY.fullmatch(key)):
        raise ValueError(
            f"--gpu {name!r} names no one GPU that check knows; give one of {', '.join(_KEYS)}, or an architecture "
            f"({', '.join(_SHARED_MEMORY)}) and a count of multiprocessors, as in sm90x132"
        )
    return Gpu(name, match[1], int(match[2]), _SHARED_MEMORY[match[1]], source)


@functools.cache  # The stand-in hides the real GPU afterwards.
def local_gpu() -> Gpu:
    """This machine's first GPU, or an H100 where it has none."""
    import torch

    from ck_moe.launch import INTERPRETED, describe

    if INTERPRETED or not torch.cuda.is_available():
        return named_gpu(ASSUMED, "assumed")
    device = describe(torch.device("cuda", 0))
    return Gpu(torch.cuda.get_device_name(0), device.arch, device.processors, device.shared_memory, "found")


def _words(name: str) -> set[str]:
    return set(re.findall("rtx|[a-z0-9]+", name.lower()))
