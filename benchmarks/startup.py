"""The load time that a converted folder saves: vLLM's own loader on one GPU, with no engine around it.

A time runs from building the model to weights that are ready for the kernels. The files are in the page cache. The
converted copies go in a temporary folder, which needs room for twice the checkpoint.
"""

import argparse
import dataclasses
import gc
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from engine import MODEL
from safetensors.torch import save_file

import ck_moe_weights
from vllm_ck_moe import register
from vllm_ck_moe.settings import override_mode, override_packing

VOCABULARY = 1024  # small, so that a few layers weigh as they do in the whole model


class Route(NamedTuple):
    folder: str
    mode: str = "require"
    pack: bool = False
    replaces: str | None = None  # the route that it saves time on


def write_synthetic(folder: Path, layers: int) -> None:
    """Layers of Qwen3-30B-A3B's shape, which all hold the same random weights."""
    hidden, width, head = MODEL["hidden_size"], MODEL["moe_intermediate_size"], MODEL["head_dim"]
    queries, keys = MODEL["num_attention_heads"] * head, MODEL["num_key_value_heads"] * head
    expert = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "mlp.gate": (MODEL["num_experts"], hidden),
        **{f"mlp.experts.{e}.{name}": shape for e in range(MODEL["num_experts"]) for name, shape in expert.items()},
    }

    def drawn(shapes: dict[str, Any]) -> dict[str, torch.Tensor]:
        return {name: torch.randn(shape, device="cuda").mul(0.02).bfloat16().cpu() for name, shape in shapes.items()}

    torch.manual_seed(0)
    ends = {"model.embed_tokens": (VOCABULARY, hidden), "model.norm": (hidden,), "lm_head": (VOCABULARY, hidden)}
    layer = drawn(shapes)
    shards = [drawn(ends), *({f"model.layers.{i}.{name}": t for name, t in layer.items()} for i in range(layers))]
    folder.mkdir()
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({f"{name}.weight": tensor for name, tensor in shard.items()}, folder / file, {"format": "pt"})
        files |= {f"{name}.weight": file for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(MODEL | {"num_hidden_layers": layers, "vocab_size": VOCABULARY}))


def prepare_routes(source: str, scratch: Path) -> dict[str, Route]:
    converted, packed = scratch / "converted", scratch / "packed"
    ck_moe_weights.convert(source, converted)
    routes = {
        "stock": Route(source, "off"),
        "shuffled at load": Route(source),
        "converted": Route(str(converted), replaces="shuffled at load"),
    }
    try:
        ck_moe_weights.convert(source, packed, pack=True)
    except ValueError as error:
        print(f"no 12-bit routes: {error}", file=sys.stderr)
        return routes
    return routes | {
        "packed at load": Route(source, pack=True),
        "converted with --pack": Route(str(packed), replaces="packed at load"),
    }


def start_vllm(source: str, scratch: Path) -> None:
    from vllm import ModelRegistry, distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager

    with override_mode("require"):
        register()
    # Given only a model's name, vLLM starts a second Python to inspect its class.
    for name in ModelRegistry.models.keys() & ck_moe_weights.read_config(source).get("architectures", []):
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/rendezvous", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
    init_workspace_manager(torch.device("cuda", 0))


def use_threads(threads: int, ranks: int) -> int:
    from vllm.utils.torch_utils import startup_omp_num_threads

    torch.set_num_threads(threads or startup_omp_num_threads(ranks))
    return torch.get_num_threads()


def load_seconds(route: Route, ranks: int) -> float:
    """The experts are loaded as the first of `ranks` tensor-parallel ranks loads them, and all else whole."""
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.fused_moe import layer as factory
    from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
    from vllm.model_executor.model_loader import get_model

    options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 2048, "use_tqdm_on_load": False}
    config = EngineArgs(model=route.folder, attention_backend="TRITON_ATTN", **options).create_engine_config()
    parallel = dataclasses.replace(FusedMoEParallelConfig.make_no_parallel(), tp_size=ranks)
    gc.collect()
    torch.cuda.empty_cache()
    with (
        override_mode(route.mode),
        override_packing(route.pack),
        set_current_vllm_config(config),
        mock.patch.object(factory, "make_parallel_config", return_value=parallel),
        mock.patch.object(gc, "collect"),  # The loader's two collections take as long as a few layers, on any route.
        torch.no_grad(),
    ):
        start = time.perf_counter()
        model = get_model(vllm_config=config)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
    for param in model.parameters():  # vLLM's caches may keep a layer alive
        param.data = param.new_empty(0)
    return seconds


def measure(routes: dict[str, Route], ranks: int, repeats: int) -> dict[str, list[float]]:
    """The routes take turns, after one round that is not timed."""
    rounds = [{name: load_seconds(route, ranks) for name, route in routes.items()} for _ in range(1 + repeats)]
    return {name: [each[name] for each in rounds[1:]] for name in routes}


def show(routes: dict[str, Route], case: str, seconds: dict[str, list[float]]) -> None:
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    print(f"{case:24}{'median s':>9}{'least':>8}{'most':>8}{'saves':>8}")
    for name, route in routes.items():
        saves = f"{1 - medians[name] / medians[route.replaces]:8.1%}" if route.replaces else ""
        print(f"{name:24}{medians[name]:9.3f}{min(seconds[name]):8.3f}{max(seconds[name]):8.3f}{saves}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a folder or a Hugging Face name; by default a synthetic checkpoint")
    parser.add_argument("--layers", type=int, default=2, help="of the synthetic checkpoint, 1.25 GB each")
    parser.add_argument("--tp", type=int, nargs="+", default=[1], help="time one rank's share of the experts")
    parser.add_argument("--threads", type=int, nargs="+", default=[0], help="0, the default, is what vLLM gives a rank")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if min(options.layers, options.repeats, *options.tp) < 1 or min(options.threads) < 0:
        parser.error("--layers, --tp and --repeats must be at least 1, and --threads at least 0")
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

    result: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "model": options.model, "seconds": {}}
    with tempfile.TemporaryDirectory() as scratch:
        source = options.model or str(Path(scratch, "source"))
        if options.model is None:
            result["model"] = f"{options.layers} layers of Qwen3-30B-A3B's shape"
            write_synthetic(Path(source), options.layers)
        try:
            routes = prepare_routes(source, Path(scratch))
        except ValueError as error:
            sys.exit(str(error))
        start_vllm(source, Path(scratch))
        gc.freeze()  # so that the collection between loads is quick
        print(f"{result['model']}, {result['gpu']}")
        for threads, ranks in itertools.product(options.threads, options.tp):
            case = f"TP{ranks}, {use_threads(threads, ranks)} threads"
            seconds = result["seconds"][case] = measure(routes, ranks, options.repeats)
            show(routes, case, seconds)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
