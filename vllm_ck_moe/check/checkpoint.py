"""A checkpoint's config and tensor headers. vLLM builds layers from the config, so the headers are held against it."""

import codecs
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ck_moe_weights import hub
from ck_moe_weights.architectures import AT_LOAD, Architecture
from ck_moe_weights.config import read_json
from ck_moe_weights.experts import FLOATS, find_matrices, layer_number
from ck_moe_weights.folder import CONFIG, MISTRAL_CONFIG, Folder
from ck_moe_weights.marker import KEY, Marker
from ck_moe_weights.shards import DamagedShard, Shard, Tensor


class NotCompared(Exception):
    """Why the headers say nothing for or against the config."""


def find_model(model: str) -> str:
    """What to give vLLM. Raises ValueError for the mistakes that show without it, as it is slow to import."""
    if (path := hub.local_path(model)) is None:
        _check_config(hub.fetch_config(model))
        return model
    if not path.is_dir() and path.name not in (CONFIG, MISTRAL_CONFIG):
        raise ValueError(f"{model} is a file; name the model's folder, which holds its {CONFIG}")
    folder = path if path.is_dir() else path.parent
    configs = [folder / name for name in (CONFIG, MISTRAL_CONFIG) if (folder / name).exists()]
    _check_config(configs[0] if configs else folder / CONFIG)
    return str(folder)


def config_arguments(model: str) -> list[str]:
    """vLLM tells Mistral's own format by the weights' files, which a folder may not have yet."""
    folder = Path(model)
    return ["--config-format=mistral"] if folder.is_dir() and not (folder / CONFIG).exists() else []


def unreadable_shard(model: str) -> str | None:
    """vLLM reads the headers of some checkpoints as it builds them, and then fails obscurely."""
    try:
        for path in sorted(Path(model).glob("*.safetensors")):
            Shard.read(path)
    except (ValueError, OSError) as error:
        return str(error)
    return None


def _check_config(path: Path) -> None:
    _read_marked(path)
    if path.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError(f"{path} starts with a byte-order mark, which vLLM cannot read; save it as plain UTF-8")


def _read_marked(path: Path) -> tuple[dict[str, Any], Marker | None]:
    """The config as it was before any conversion, and the conversion's marker."""
    config = read_json(path)
    return {key: value for key, value in config.items() if key != KEY}, Marker.from_config(config)


def find_misfit(model: str, revision: str | None, quantized: Mapping[str, bool]) -> str | None:
    """How the experts' tensors differ from the config. `quantized` is what each layer, by name, expects to load."""
    try:
        path, tensors = _headers(model, revision)
    except DamagedShard:
        raise
    except (ValueError, OSError) as error:
        raise NotCompared(str(error)) from error
    config, marker = _read_marked(path)
    if marker:
        tensors = [_unconverted(tensor, marker) for tensor in tensors]
    try:
        architecture = Architecture.from_config(config, mistral=path.name == MISTRAL_CONFIG)
    except ValueError as error:
        raise NotCompared("check does not know how this architecture lays out its experts") from error
    try:
        matrices = find_matrices(architecture, tensors, pack=False)
    except ValueError as error:
        if AT_LOAD in str(error):
            raise NotCompared("check does not know these names for the experts' tensors") from error
        return str(error)
    expected = {layer_number(name): is_quantized for name, is_quantized in quantized.items()}
    for tensor in (tensor for tensor in tensors if tensor.name in matrices):
        is_quantized = tensor.dtype not in FLOATS
        if expected.get(layer_number(tensor.name), is_quantized) != is_quantized:
            kind = "unquantized" if is_quantized else "quantized"
            return f"{tensor.name} is {tensor.dtype}, but by the config vLLM builds that layer {kind}"
    return None


def _headers(model: str, revision: str | None) -> tuple[Path, list[Tensor]]:
    if (root := hub.local_path(model)) is None:
        return hub.fetch_config(model, revision), hub.fetch_headers(model, revision)
    folder = Folder.read(root)
    return root / folder.config_name, [tensor for shard in folder.shards.values() for tensor in shard.tensors]


def _unconverted(tensor: Tensor, marker: Marker) -> Tensor:
    if (matrix := marker.classify(tensor.name, tensor.shape)) is None:
        return tensor
    return replace(tensor, shape=matrix.shape, dtype="BF16" if matrix.packed else tensor.dtype)
