"""With no GPU, vLLM runs on the platform in examples/no_gpu. It must be chosen before vLLM is imported."""

import functools
import importlib.util

import pytest

import no_gpu
from tests.conftest import HAS_GPU

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
elif not HAS_GPU:
    no_gpu.activate()


@pytest.fixture(scope="session")
def _one_rank(tmp_path_factory, device):
    from tests.plugin.bare_layer import join_as_only_rank

    join_as_only_rank(tmp_path_factory.mktemp("rendezvous"))


@pytest.fixture
def config(_one_rank, device):
    """A fresh vLLM configuration and workspace, for building bare layers."""
    import torch
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker import workspace

    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(device)
    config = VllmConfig()
    config.compilation_config.fast_moe_cold_start = False
    # vLLM compiles some of its routers, which takes far longer than these tests.
    with set_current_vllm_config(config), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield config
    workspace.reset_workspace_manager()


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Writes one of checkpoints.CASES the first time that it is asked for."""
    from tests.plugin.checkpoints import CASES, Checkpoint

    folder = tmp_path_factory.mktemp("checkpoints")
    write = functools.cache(lambda name, seed: Checkpoint.write(CASES[name], folder / f"{name}-{seed}", seed))
    return lambda name, seed=0: write(name, seed)


@pytest.fixture(scope="session")
def sources(tmp_path_factory, checkpoints):
    """The folder of one of folders.LAYOUTS or checkpoints.CASES."""
    from tests.plugin.folders import LAYOUTS, write_layout

    folder = tmp_path_factory.mktemp("sources")
    write = functools.cache(lambda name, seed: write_layout(folder / f"{name}-{seed}", name, seed))
    return lambda name, seed=0: write(name, seed) if name in LAYOUTS else checkpoints(name, seed).folder
