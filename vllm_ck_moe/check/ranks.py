"""The first rank of a deployment whose other ranks do not exist."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.config import ParallelConfig
from vllm.distributed import parallel_state


class _Group(parallel_state.GroupCoordinator):
    """Knows its members, and has no way to reach them."""

    def __init__(self, group_ranks: list[list[int]], *args: Any, group_name: str, **kwargs: Any) -> None:
        self.unique_name, self.group_ranks = group_name, group_ranks
        self.ranks = next(ranks for ranks in group_ranks if 0 in ranks)
        self.world_size = len(self.ranks)
        self.rank = self.local_rank = self.rank_in_group = self.device_index = 0
        self.cpu_group = self.device_group = dist.new_group(self.ranks)
        self.device = torch.device("meta")
        self.device_communicator = self.mq_broadcaster = None
        self.use_device_communicator = self.use_custom_op_call = False

    def destroy(self) -> None:
        pass


@contextmanager
def as_first_rank(parallel: ParallelConfig) -> Iterator[None]:
    ranks = list(range(parallel.world_size_across_dp))
    dist.init_process_group("fake", rank=0, world_size=len(ranks), store=FakeStore())
    world = _Group([ranks], group_name="world")
    try:
        with mock.patch.multiple(parallel_state, GroupCoordinator=_Group, _WORLD=world, _NODE_COUNT=1):
            with mock.patch.object(parallel, "enable_elastic_ep", False):  # Its groups meet at a server.
                parallel_state.initialize_model_parallel(
                    parallel.tensor_parallel_size,
                    parallel.pipeline_parallel_size,
                    parallel.prefill_context_parallel_size,
                    parallel.decode_context_parallel_size,
                )
            yield
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
