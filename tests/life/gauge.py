"""A worker extension that reads an engine's own memory, which the card's figures mix with that of other processes."""

import psutil
import torch


class MemoryGauge:
    def own_memory(self):
        return {
            "GPU tensors": torch.cuda.memory_allocated(),
            "GPU reserved": torch.cuda.memory_reserved(),
            "engine RSS": psutil.Process().memory_info().rss,
        }
