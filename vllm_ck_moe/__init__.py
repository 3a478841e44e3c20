"""The vLLM plugin. Importing this module loads neither torch nor vLLM."""

import functools
import os
from importlib import metadata

from vllm_ck_moe import settings


def register() -> None:
    """vLLM's entry point, called once in each of its processes. An error raised here stops vLLM."""
    from vllm import __version__, envs
    from vllm.logger import init_logger

    settings.check_environment()
    # vLLM hashes these into its torch.compile cache key, and treats any other VLLM_* variable as a mistake.
    for name, default in settings.DEFAULTS.items():
        envs.environment_variables[name] = functools.partial(os.environ.get, name, default)
    # Which layers we take, and so the traced graph, can change with an upgrade.
    envs.environment_variables["VLLM_CK_MOE_RELEASE"] = functools.partial(metadata.version, "vllm-ck-moe")

    mode = settings.current_mode()
    if reason := settings.version_refusal(__version__):
        if mode == "require":
            raise RuntimeError(f"VLLM_CK_MOE=require, but {reason}")
        init_logger(settings.LOGGER).warning("ck-moe stays off, and converted checkpoints will not load: %s", reason)
    elif mode == "off":
        from vllm_ck_moe import loading

        loading.install()
    else:
        from vllm_ck_moe import hooks

        hooks.install()
