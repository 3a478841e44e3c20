"""2,000 requests to `vllm serve`, 64 at a time: no error, flat memory, and the same answers afterwards."""

import json
import time
from types import SimpleNamespace

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.life.load import Request, random_requests, send_all
from tests.life.models import VOCABULARY, model_in, prompts_of, written
from tests.plugin.logs import assert_ran_warmed_up
from tests.plugin.server import Server

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("soak")]

REQUESTS, CONCURRENCY, STRETCH = 2000, 64, 250
# Bounded caches have an entry for each token count, and would take many thousands of mixed requests to fill.
FILLING = [Request([1] * length, 1, False, None) for length in range(CONCURRENCY, 2040)]
MIB = 1 << 20
# From the end of the first stretch on.
ALLOWED_GROWTH = {"GPU tensors": MIB, "GPU reserved": 32 * MIB, "engine RSS": 4 * MIB, "API server RSS": 4 * MIB}
ARGUMENTS = [
    *("--attention-backend", "TRITON_ATTN", "--max-model-len", "2048", "--no-enable-prefix-caching"),
    *("--max-num-seqs", str(CONCURRENCY), "--max-num-batched-tokens", "4096"),
    *("--gpu-memory-utilization", "0.02", "--kv-cache-memory-bytes", str(128 * MIB)),
    *("--compilation-config", json.dumps({"cudagraph_capture_sizes": [1, 16, 64]})),
    *("--jit-monitor-mode", "warn", "--worker-extension-cls", "tests.life.gauge.MemoryGauge"),
]


def _probe(server):
    """One prompt at a time, as the last bits of an answer depend on its batch."""
    return [server.score([prompt], 8) for prompt in prompts_of(2, 12, 300, 1000)]


def _metric(server, name):
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics", trust_env=False, timeout=60).text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}")


def _memory_when_idle(server):
    server.score([[1, 2]], 1)  # The gauges below date from the last step that gave a reply.
    for _ in range(600):
        if _metric(server, "num_requests_running") == 0:
            (engine,) = server.client.request("/collective_rpc", {"method": "own_memory"})["results"]
            return engine | {"API server RSS": psutil.Process(server.process.pid).memory_info().rss}
        time.sleep(0.1)
    raise AssertionError("requests are running that nobody waits for")


def _show(stage, memory):
    print(f"{stage}:", *(f"{name} {size / MIB:.1f} MiB;" for name, size in memory.items()))


@pytest.fixture(scope="module")
def soak(tmp_path_factory):
    folder = tmp_path_factory.mktemp("soak")
    model, requests = written(**model_in(folder)), random_requests(REQUESTS, VOCABULARY)
    words = models.WordLevel({f"t{token}": token for token in range(VOCABULARY)}, unk_token="t0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(model)
    with Server(model, "require", ARGUMENTS, folder, environment={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        server.wait_until_ready()
        probes, memory = [_probe(server)], []
        for stage, filling in (("started", []), ("caches filled", FILLING)):
            send_all(server.url, server.served_name, filling, 1)
            _show(stage, _memory_when_idle(server))
        for sent in range(0, REQUESTS, STRETCH):
            send_all(server.url, server.served_name, requests[sent : sent + STRETCH], CONCURRENCY)
            memory.append(_memory_when_idle(server))
            _show(f"{sent + STRETCH} requests", memory[-1])
        probes.append(_probe(server))
        tokens = {kind: _metric(server, f"{kind}_tokens_total") for kind in ("prompt", "generation")}
        print("tokens:", tokens)
        return SimpleNamespace(requests=requests, probes=probes, memory=memory, tokens=tokens, log=server.log)


def test_the_server_logs_no_error_and_compiles_nothing_of_ours(soak):
    _, serving = soak.log.split("Application startup complete")
    assert [line for line in serving.splitlines() if "ERROR" in line or "Traceback" in line] == []
    assert_ran_warmed_up(soak.log)


def test_aborted_requests_are_cut_short(soak):
    asked = {False: len(FILLING), True: 0}
    for request in soak.requests:
        asked[request.hangs_up_after is not None] += request.new_tokens
    assert asked[False] < soak.tokens["generation"] < asked[False] + asked[True] / 2


@pytest.mark.parametrize("name", ALLOWED_GROWTH)
def test_memory_is_flat(soak, name):
    sizes = [sample[name] for sample in soak.memory]
    assert max(sizes) - sizes[0] <= ALLOWED_GROWTH[name], sizes
    assert sizes[0] > 0


def test_the_answers_are_the_same_afterwards(soak):
    before, after = soak.probes
    assert after == before
