"""Has vLLM build a model with no weights, under the real plugin. Import this only after `stand_in.pose_as`."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, NoReturn
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype

import ck_moe
from ck_moe.launch import Device, recording
from vllm_ck_moe import hooks, method
from vllm_ck_moe.check.gpus import Gpu
from vllm_ck_moe.check.ranks import as_first_rank
from vllm_ck_moe.check.stand_in import NoMemory

# These keep their defaults. One stage has the layers of all, no tokenizer is read, and no other machine is involved.
_IGNORED = (
    *("trust_remote_code", "pipeline_parallel_size", "reasoning_parser", "reasoning_config", "nnodes", "node_rank"),
    *(f"data_parallel_{name}" for name in ("address", "backend", "rank", "start_rank", "size_local")),
    *(f"data_parallel_{name}_lb" for name in ("hybrid", "external", "multi_port_external")),
)


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"vllm serve: {message}")


def engine_config(model: str, tp: int | None, arguments: Sequence[str]) -> VllmConfig:
    """`arguments` are those of `vllm serve`."""
    from vllm.entrypoints.common.cli_args import make_arg_parser

    parser = _Parser()
    commands = parser.add_subparsers()
    make_arg_parser(commands.add_parser("serve"))
    parsed = parser.parse_args(["serve", model, *arguments])
    parsed.model = model  # as `vllm serve` does with its first argument
    options = AsyncEngineArgs.from_cli_args(parsed)
    if tp is not None:
        if options.tensor_parallel_size not in (1, tp):
            raise ValueError(f"--tp {tp} contradicts --tensor-parallel-size {options.tensor_parallel_size}")
        options.tensor_parallel_size = tp
    vars(options).update({field.name: field.default for field in fields(options) if field.name in _IGNORED})
    options.skip_tokenizer_init, options.distributed_executor_backend = True, "mp"
    return options.create_engine_config()


@contextlib.contextmanager
def built_model(config: VllmConfig, gpu: Gpu) -> Iterator[torch.nn.Module]:
    """The first rank's model, with our layers as they are after loading."""
    hooks.install()  # Under VLLM_CK_MOE=off too, so that the layers give that as their reason.
    with (
        set_current_vllm_config(config),
        as_first_rank(config.parallel_config),
        recording(Device(gpu.arch, gpu.processors, gpu.shared_memory)),
    ):
        with set_default_torch_dtype(config.model_config.dtype), torch.device("meta"), NoMemory():
            model = get_model_loader(config.load_config).create_model(config, config.model_config)
            _process_weights(model)
        yield model


def _our_layers(model: torch.nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    return {name: each for name, each in modules if isinstance(getattr(each, "quant_method", None), method.CKMethod)}


def _process_weights(model: torch.nn.Module) -> None:
    shuffled: dict[tuple[Any, ...], dict[str, Any]] = {}
    for layer in _our_layers(model).values():
        ours = layer.quant_method
        # Shuffling takes long even with no values, so layers that are alike share the result.
        shapes = ((name, param.shape, param.dtype) for name, param in layer.named_parameters())
        layer._parameters.update(
            shuffled.setdefault((type(ours), ours.weights.format.scheme, *shapes), layer._parameters)
        )
        dispatches = ours.moe.dp_size > 1 or ours.moe.moe_parallel_config.use_all2all_kernels
        # A dispatcher would connect to the other ranks.
        with mock.patch.object(method, "make_moe_kernel") if dispatches else contextlib.nullcontext():
            ours.process_weights_after_loading(layer)


def loads_quantized(model: torch.nn.Module) -> dict[str, bool]:
    """For each of our layers, whether it expects a checkpoint's quantized weights."""
    methods = {name: layer.quant_method for name, layer in _our_layers(model).items()}
    plain = None, ck_moe.TWELVE_BIT
    return {name: not (ours.uses_meta_device or ours.weights.format.scheme in plain) for name, ours in methods.items()}
