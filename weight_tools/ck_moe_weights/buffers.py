"""Memory that each thread keeps, since touching fresh pages costs more than the shuffle does."""

import threading

import numpy as np

_kept = threading.local()


def buffer(name: str, size: int) -> np.ndarray:
    """`size` bytes, which last until this thread asks for the same name again."""
    buffers = vars(_kept)
    if name not in buffers or len(buffers[name]) < size:
        buffers[name] = np.empty(size, np.uint8)
    return buffers[name][:size]
