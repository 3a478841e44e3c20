"""Two half batches take turns on one layer, under vLLM's own scheduling of dual-batch overlap."""

import threading
from unittest import mock

import torch
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.v1.worker import ubatching, workspace

import ck_moe
from tests.plugin.bare_layer import DEVICE, LoadedLayer, build, inputs, use_the_workspace
from tests.plugin.ranks import MAX_TOKENS, as_dispatching_rank


def _overlapped(runner, batches, config):
    contexts, outputs = [create_forward_context(None, config) for _ in batches], {}
    stream, ready = mock.Mock(), threading.Barrier(len(batches) + 1)
    with mock.patch("torch.Event"):
        turns = ubatching.make_ubatch_contexts(len(batches), stream, stream, contexts, ready)

    def run(turn, batch):
        with turn, torch.no_grad():
            outputs[turn.id] = runner(*batch)

    threads = [threading.Thread(target=run, args=work, daemon=True) for work in zip(turns, batches, strict=True)]
    with mock.patch.object(ubatching, "current_stream", return_value=stream), override_forward_context(None):
        for thread in threads:
            thread.start()
        ready.wait()
        turns[0].cpu_wait_event.set()
        for thread in threads:
            thread.join(120)
    return [outputs[turn.id] for turn in turns]


def test_each_half_has_its_own_memory_and_its_usual_output(config, monkeypatch):
    config.scheduler_config.max_num_batched_tokens = MAX_TOKENS
    use_the_workspace(monkeypatch)
    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(DEVICE, num_ubatches=2)
    monkeypatch.setattr(ubatching, "_SCHEDULE", None)  # vLLM leaves it set
    as_dispatching_rank(monkeypatch, "mooncake_ep", 0)
    layer = LoadedLayer.of(build(experts=4))
    halves = list(zip(*(rows.chunk(2) for rows in inputs(8, experts=4)), strict=True))
    one_by_one = [layer(*half) for half in halves]
    with mock.patch.object(ck_moe, "batched_experts", wraps=ck_moe.batched_experts) as kernels:
        overlapped = _overlapped(layer.runner, halves, config)
    assert all(ours.any() and torch.equal(ours, usual) for ours, usual in zip(overlapped, one_by_one, strict=True))
    assert len({call.kwargs[name].data_ptr() for call in kernels.call_args_list for name in ("out", "workspace")}) == 4
