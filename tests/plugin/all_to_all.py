"""Stand-ins for the all-to-all libraries' buffers, under vLLM's own prepare and finalize classes.

What a library leaves unwritten is NaN here. With no `group`, a rank gets only its own tokens and combines only its own
experts, so its output is its term of the layer's. Only `HighThroughput` waits for the GPU, as DeepEP's does.
"""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe import all2all_utils

BATCHED = ["deepep_low_latency", "nixl_ep", "mooncake_ep"]
TOKEN_MAJOR = ["deepep_high_throughput", "deepep_v2", "flashinfer_nvlink_one_sided", "flashinfer_nvlink_two_sided"]
# The hidden sizes that the low-latency stand-in is "built" for. The real ones start at 2,048.
HIDDEN_SIZES = [256, 512]

_DONE = SimpleNamespace(event=None)


def _fill_to(rows, tensor, value):
    return F.pad(tensor, (0, 0, 0, rows - tensor.shape[-2]), value=value)


class LowLatency:
    """DeepEP's low-latency calls, which NIXL and Mooncake have under shorter names."""

    def __init__(self, rank, ranks, group):
        self._rank, self._ranks, self._group = rank, ranks, group

    def _from_everyone(self, tensor, most, filler):
        if self._group is None:
            return _fill_to(most * self._ranks, tensor, filler)
        parts = [tensor.new_empty(most, tensor.shape[1]) for _ in range(self._ranks)]
        dist.all_gather(parts, _fill_to(most, tensor, filler), self._group)
        return torch.cat(parts)

    def dispatch(self, x, ids, num_max_dispatch_tokens_per_rank, num_experts, use_fp8, use_ue8m0=False, **_):
        assert (ids.dtype, use_ue8m0) == (torch.int64, False)
        most, local = num_max_dispatch_tokens_per_rank, num_experts // self._ranks
        x, ids = self._from_everyone(x, most, torch.nan), self._from_everyone(ids, most, -1)
        mine = torch.arange(local, device=x.device) + self._rank * local
        chosen = ids == mine[:, None, None]  # [experts, tokens, top_k]
        live, tokens = chosen.any(-1).int().sort(descending=True, stable=True)
        rows = x[tokens].where(live[..., None] == 1, torch.nan)
        handle = chosen, tokens.argsort(), most
        return self._in_fp8(rows) if use_fp8 else rows, live.sum(1, dtype=torch.int32), handle, _DONE, lambda: None

    @staticmethod
    def _in_fp8(rows):
        """The scales lie with the rows innermost."""
        groups = rows.float().unflatten(-1, (-1, 128))
        scales = groups.abs().amax(-1).clamp(min=1e-4) / 448
        return (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn), scales.mT.contiguous().mT

    def combine(self, outputs, ids, weights, handle, out, **_):
        chosen, places, most = handle
        assert (outputs.shape[:2], outputs.is_contiguous(), weights.dtype) == (places.shape, True, torch.float32)
        weights = self._from_everyone(weights, most, 0).where(chosen, 0).sum(-1, keepdim=True)
        terms = weights * outputs.take_along_dim(places[..., None], dim=1)
        total = terms.where(chosen.any(-1, keepdim=True), 0).sum(0)
        if self._group is not None:
            dist.all_reduce(total, group=self._group)
            total = total[self._rank * most :]
        out.copy_(total[: len(out)])
        return out, _DONE, lambda: None

    low_latency_dispatch, low_latency_combine = dispatch, combine


class _OneSender:
    def __init__(self, rank, ranks, group):
        assert group is None
        self._rank, self._ranks = rank, ranks

    def _local(self, ids, experts):
        """DeepEP numbers a rank's experts from 0, and gives the others -1."""
        each = experts // self._ranks
        return (ids - self._rank * each).where(ids // each == self._rank, -1)


class HighThroughput(_OneSender):
    """Delivers only the tokens that have an expert here."""

    def capture(self):
        return _DONE

    def get_dispatch_layout(self, topk_idx, num_experts, **_):
        return None, None, num_experts, None, _DONE

    def dispatch(self, x, num_tokens_per_expert, topk_idx, topk_weights, **_):
        ids = self._local(topk_idx, num_tokens_per_expert)
        sent, counts = (ids >= 0).any(1), ids[ids >= 0].bincount().tolist()
        return x[sent], ids[sent], topk_weights.where(ids >= 0, 0)[sent], counts, sent, _DONE

    def combine(self, x, handle, **_):
        return x.new_zeros(len(handle), x.shape[1]).index_put((handle,), x), None, _DONE


class Elastic(_OneSender):
    """DeepEP v2 delivers room for every rank's tokens, and leaves even the ids of the spare rows unwritten."""

    num_max_tokens_per_rank = sys.maxsize

    def dispatch(self, x, topk_idx, topk_weights, num_experts, num_max_tokens_per_rank, **_):
        rows, ids = num_max_tokens_per_rank * self._ranks, self._local(topk_idx, num_experts)
        received = torch.full((1,), len(x), dtype=torch.int32, device=x.device)
        handle = SimpleNamespace(psum_num_recv_tokens_per_scaleup_rank=received, tokens=len(x))
        weights = _fill_to(rows, topk_weights.where(ids >= 0, torch.nan), torch.nan)
        return _fill_to(rows, x, torch.nan), _fill_to(rows, ids, 0), weights, handle, _DONE

    def combine(self, x, handle, **_):
        return x[: handle.tokens], None, _DONE


class NvLink(_OneSender):
    """FlashInfer delivers room for every rank's tokens too, with global ids and -1 in the spare rows."""

    def dispatch(self, x, ids, weights, hidden_states_scale, runtime_max_tokens_per_rank):
        rows = runtime_max_tokens_per_rank * self._ranks
        x, ids, weights = _fill_to(rows, x, torch.nan), _fill_to(rows, ids, -1), _fill_to(rows, weights, torch.nan)
        self._outputs = torch.full_like(x, torch.nan)
        return SimpleNamespace(hidden_states=x, topk_ids=ids, topk_weights=weights, hidden_states_scale=None)

    def get_combine_input_buffer(self, dtype):
        return self._outputs

    def combine(self, outputs, output):
        return output.copy_(outputs[: len(output)])


def _import_with_stand_ins(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "deep_ep", mock.Mock(Config=object, EPHandle=object))
        patch.setitem(sys.modules, "nixl_ep", SimpleNamespace(Buffer=object))
        return importlib.import_module(f"{all2all_utils.__package__}.prepare_finalize.{name}")


def install(monkeypatch, backend, rank, ranks, group=None):
    """Layers that are processed from here on get a stand-in for the buffer of `backend`."""
    kinds = dict.fromkeys(BATCHED, LowLatency) | {"deepep_high_throughput": HighThroughput, "deepep_v2": Elastic}
    buffer = kinds.get(backend, NvLink)(rank, ranks, group)
    manager = SimpleNamespace(rank=rank, world_size=ranks, dp_world_size=ranks, max_num_ep_ranks=ranks)
    manager.get_handle = manager.get_communication = manager.initialize = lambda *_, **__: buffer
    monkeypatch.setattr(all2all_utils, "get_ep_all2all_manager", lambda: manager)
    # vLLM imports these names only where their libraries are installed.
    for module in map(_import_with_stand_ins, ("deepep_ll", "deepep_ht", "deepep_v2", "nixl_ep", "mooncake_ep")):
        for name, value in vars(module).items():
            if name.endswith(("PrepareAndFinalize", "QUANT_BLOCK_SHAPE")):
                monkeypatch.setattr(all2all_utils, name, value, raising=False)
            if hasattr(value, "__dict__") and "SUPPORTED_HIDDEN_SIZES" in vars(value):
                monkeypatch.setattr(value, "SUPPORTED_HIDDEN_SIZES", HIDDEN_SIZES)
    if isinstance(buffer, NvLink):
        _install_nvlink(monkeypatch, backend, manager)


def _install_nvlink(monkeypatch, backend, manager):
    module = _import_with_stand_ins(backend)
    (manager_class,) = (name for name in vars(module) if name.endswith("SidedManager"))
    ep_group = SimpleNamespace(device_communicator=SimpleNamespace(all2all_manager=manager))
    monkeypatch.setattr(module, manager_class, SimpleNamespace)
    monkeypatch.setattr(module, "get_ep_group", lambda: ep_group)
    monkeypatch.setattr(module, "get_local_sizes", lambda: None)
    monkeypatch.setattr(all2all_utils, "flashinfer_one_sided_dispatch_layout", mock.Mock())  # it imports FlashInfer
