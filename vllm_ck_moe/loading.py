"""Lets vLLM's loaders read converted checkpoints, whoever computes the experts.

A route that goes round `get_all_weights` meets tensors whose shapes fit no parameter, and stops.
"""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.transformers_utils.repo_utils import try_get_local_file

from ck_moe_weights.folder import CONFIG, MISTRAL_CONFIG, read_marker
from ck_moe_weights.marker import KEY, Marker
from vllm_ck_moe.settings import LOGGER, current_mode, override_packing, wants_packing

logger = init_logger(LOGGER)

Method = Callable[..., Any]


@functools.cache
def install() -> None:
    # Some loaders build their model without `create_model`, and vLLM's preload daemon calls it alone.
    wrap_loaders("load_model", _following_the_marker)
    wrap_loaders("create_model", _following_the_marker)
    wrap_loaders("get_all_weights", _restoring)


def wrap_loaders(name: str, wrap: Callable[[Method], Method], loader: type[BaseModelLoader] = BaseModelLoader) -> None:
    """Wrap a method in every loader that defines it."""
    if method := vars(loader).get(name):
        setattr(loader, name, functools.wraps(method)(wrap(method)))
    for subclass in loader.__subclasses__():
        wrap_loaders(name, wrap, subclass)


def _marker(model_config: ModelConfig) -> Marker | None:
    """From the folder itself, as a reload can name another one while vLLM keeps the first one's configuration."""
    found = (try_get_local_file(model_config.model, name, model_config.revision) for name in (CONFIG, MISTRAL_CONFIG))
    # An ordinary checkpoint's files are not ours to parse.
    config = next((path for path in found if isinstance(path, Path) and KEY.encode() in path.read_bytes()), None)
    try:
        return None if config is None else read_marker(config.parent)
    except ValueError as error:
        raise ValueError(f"{model_config.model}: {error}") from None


def _following_the_marker(build: Method) -> Method:
    def build_as_marked(
        self: BaseModelLoader, vllm_config: VllmConfig, model_config: ModelConfig, *args: Any, **kwargs: Any
    ) -> torch.nn.Module:
        marker = _marker(model_config)
        with override_packing(wants_packing() or (marker is not None and marker.packed)):
            if wants_packing() and current_mode() == "off":
                logger.warning_once("VLLM_CK_MOE=off, so no experts are held in 12 bits")
            return build(self, vllm_config, model_config, *args, **kwargs)

    return build_as_marked


def _restoring(get_all_weights: Method) -> Method:
    def get_plain_weights(self: BaseModelLoader, model_config: ModelConfig, model: torch.nn.Module) -> Any:
        marker, weights = _marker(model_config), get_all_weights(self, model_config, model)
        return weights if marker is None else _with_stand_ins(marker, weights)

    return get_plain_weights


def _with_stand_ins(marker: Marker, weights: Iterator[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, Any]]:
    from vllm_ck_moe.converted import Converted  # It imports the kernels, which VLLM_CK_MOE=off otherwise spares.

    logger.info_once("ck-moe is reading a converted checkpoint%s", " with 12-bit experts" if marker.packed else "")
    for name, tensor in weights:
        matrix = marker.classify(name, tensor.shape)
        yield name, tensor if matrix is None else Converted(matrix, tensor)
