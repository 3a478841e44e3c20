"""A vLLM worker extension that makes the plugin wrong on request, under CUDA graphs that are already captured."""

import functools

import torch

import ck_moe

SMALL_GRAPH_TOKENS = 4

_fused_moe = ck_moe.fused_moe
_layers = {}


@functools.cache
def _factor(kind, device):
    return torch.ones((), dtype=torch.bfloat16, device=device)


def _scaled_moe(x, experts, *args, **kwargs):
    _layers[experts.w13.data_ptr()] = experts
    everywhere, small_graphs = (_factor(kind, x.device) for kind in ("everywhere", "small graphs"))
    output = _fused_moe(x, experts, *args, **kwargs) * everywhere
    in_small_graph = x.is_cuda and torch.cuda.is_current_stream_capturing() and len(x) <= SMALL_GRAPH_TOKENS
    return output * small_graphs if in_small_graph else output


ck_moe.fused_moe = _scaled_moe  # vLLM imports a worker extension before it builds the model


class Faults:
    _experts_are_swapped = False

    @torch.inference_mode()
    def set_fault(self, fault):
        first, *_ = _layers.values()
        _factor("everywhere", first.w13.device).fill_(2 if fault == "doubled-scale" else 1)
        _factor("small graphs", first.w13.device).fill_(2 if fault == "doubled-in-small-graphs" else 1)
        if self._experts_are_swapped != (fault == "swapped-expert"):
            self._experts_are_swapped = not self._experts_are_swapped
            for stack in (first.w13, first.w2, first.w13_scales, first.w2_scales):
                if stack is not None:
                    stack[0], stack[1] = stack[1].clone(), stack[0].clone()
