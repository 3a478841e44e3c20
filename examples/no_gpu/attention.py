"""Causal attention over vLLM's paged cache, in plain torch."""

import itertools
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl


class TorchAttention(CPUAttentionBackendImpl):
    """The cache is [blocks, KV heads, block size, key and value]."""

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        if kv_cache.numel():
            tokens = (slot_mapping >= 0).nonzero().flatten()
            blocks, places = torch.unravel_index(slot_mapping[tokens], (len(kv_cache), kv_cache.shape[2]))
            kv_cache[blocks, :, places] = torch.cat([key[tokens], value[tokens]], dim=-1)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: CommonAttentionMetadata | None,
        output: torch.Tensor,
        **_: Any,
    ) -> torch.Tensor:
        output.zero_()
        if attn_metadata is None:
            return output
        spans = itertools.pairwise(attn_metadata.query_start_loc[: attn_metadata.num_reqs + 1].tolist())
        for request, (start, end) in enumerate(spans):
            length = int(attn_metadata.seq_lens[request])
            blocks = attn_metadata.block_table_tensor[request, : -(-length // kv_cache.shape[2])]
            history = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            output[start:end] = self._attend(query[start:end].transpose(0, 1), history).transpose(0, 1)
        return output

    def _attend(self, queries: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
        """Both are [heads, tokens, width]; the queries belong to the last tokens of the history."""
        keys, values = history.float().repeat_interleave(self.num_queries_per_kv, dim=0).chunk(2, dim=-1)
        scores = queries.float() @ keys.mT * self.scale
        earlier = keys.shape[1] - queries.shape[1]
        visible = torch.ones(scores.shape[1:], dtype=torch.bool).tril(earlier)
        if self.sliding_window > 0:
            visible = visible.triu(earlier - self.sliding_window + 1)
        scores = scores.where(visible, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks.float().view(-1, 1, 1))
        return (scores - total).exp() @ values


class PassMetadataThrough(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:  # abstract in the base class
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> CommonAttentionMetadata:
        return common_attn_metadata


class TorchAttentionBackend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[TorchAttention]:
        return TorchAttention

    @staticmethod
    def get_builder_cls() -> type[PassMetadataThrough]:
        return PassMetadataThrough
