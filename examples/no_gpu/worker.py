"""A CPU worker that builds its MoE layers as a GPU worker does."""

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

from no_gpu.balancing import let_events_tell_time, map_ids_to_replicas
from no_gpu.interpreter import skip_wasted_work
from no_gpu.platform import build_cuda_routers
from no_gpu.quantization import admit_awq


@torch.library.custom_op("_C::init_cpu_memory_env", mutates_args=())
def _bind_to_numa_nodes(nodes: list[int]) -> None:
    """CPUWorker calls this compiled op as it starts."""


class NoGpuWorker(CPUWorker):
    def init_device(self) -> None:
        super().init_device()
        init_workspace_manager(self.device)
        build_cuda_routers()
        admit_awq()
        map_ids_to_replicas()
        let_events_tell_time()
        skip_wasted_work()


class GlooCommunicator(CpuCommunicator):
    """Adds the uneven collectives that data parallelism needs."""

    def all_gatherv(
        self, input_: torch.Tensor | list[torch.Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> torch.Tensor | list[torch.Tensor]:
        if isinstance(input_, list):
            return [self._gather_rows(tensor, sizes) for tensor in input_]
        return self._gather_rows(input_, sizes)

    def _gather_rows(self, rows: torch.Tensor, sizes: list[int] | None) -> torch.Tensor:
        sizes = sizes or [len(rows)] * self.world_size
        gathered = rows.new_zeros(sum(sizes), *rows.shape[1:])
        gathered.split(sizes)[self.rank_in_group].copy_(rows)
        dist.all_reduce(gathered, group=self.device_group)
        return gathered

    def reduce_scatterv(self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None) -> torch.Tensor:
        total = self.all_reduce(input_.clone())
        return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group]
