"""Finding and parsing a model's config.json. No code from the checkpoint is run."""

import json
import re
from pathlib import Path
from typing import Any

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_NESTED_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")


def read_config(model: str) -> dict[str, Any]:
    """The config of a folder, a config file or a Hugging Face name. Raises ValueError with the cause."""
    return read_json(_locate(model))


def read_json(path: Path) -> dict[str, Any]:
    """A file's JSON object. Raises ValueError with the cause."""
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return config


def merge_nested(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal config with its language model's settings brought to the top."""
    for key in _NESTED_CONFIGS:
        if isinstance(config.get(key), dict):
            config = config | config[key]
    return config


def _locate(model: str) -> Path:
    path = Path(model).expanduser()
    if path.exists():
        return path / "config.json" if path.is_dir() else path
    if not HUB_NAME.fullmatch(model):
        raise ValueError("no such folder, and not a Hugging Face name (owner/model)")

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # The hub client's errors share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"no such folder, and Hugging Face gave no config.json: {cause}") from error
