"""Finding and parsing a model's config.json. No code from the checkpoint is run."""

import json
from pathlib import Path
from typing import Any

_NESTED_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")


def read_config(model: str) -> dict[str, Any]:
    """The config of a folder, a config file or a Hugging Face name. Raises ValueError with the cause."""
    from ck_moe_weights import hub  # Its client is slow to import.

    path = hub.local_path(model) or hub.fetch_config(model)
    return read_json(path / "config.json" if path.is_dir() else path)


def read_json(path: Path) -> dict[str, Any]:
    """A file's JSON object. Raises ValueError with the cause."""
    try:
        config = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {path.absolute()}: {error.strerror}") from error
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
