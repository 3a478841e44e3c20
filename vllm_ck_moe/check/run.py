"""From a model's name to the verdict on it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import Any

from ck_moe_weights.shards import DamagedShard
from vllm_ck_moe import settings
from vllm_ck_moe.check import checkpoint, gpus
from vllm_ck_moe.check.verdict import Ranks, Verdict

_REQUIRED = "VLLM_CK_MOE=require, but"


@contextmanager
def configured(
    model: str, tp: int | None, gpu_name: str | None, arguments: Sequence[str]
) -> Iterator[tuple[Any, gpus.Gpu]]:
    """vLLM's config. Any failure inside is a ValueError of one line. The process is of no use to vLLM afterwards."""
    settings.check_environment()
    named = None if gpu_name is None else gpus.named_gpu(gpu_name)
    source = checkpoint.find_model(model)
    _check_vllm()

    from vllm_ck_moe.check import stand_in

    gpu = named or gpus.local_gpu()
    stand_in.pose_as(gpu)

    from vllm_ck_moe.check import build, failures

    with failures.explained(source):
        yield build.engine_config(source, tp, [*checkpoint.config_arguments(source), *arguments]), gpu


def check_model(model: str, tp: int | None, gpu_name: str | None, arguments: Sequence[str]) -> Verdict:
    """Raises ValueError with one line if there is no verdict."""
    with configured(model, tp, gpu_name, arguments) as (config, gpu):
        parallel = config.parallel_config
        ranks = Ranks(parallel.tensor_parallel_size, parallel.data_parallel_size, parallel.enable_expert_parallel)
        in_force = {name: os.environ.get(name) or default for name, default in settings.DEFAULTS.items()}
        verdict = Verdict(model, config.model_config.architecture, gpu, ranks, in_force)
        if gpu.is_amd:
            verdict.notes.append("the model was built as on an H100; on ROCm vLLM may pick other classes")
        if config.speculative_config:
            verdict.notes.append("the draft model's layers were not checked")
        try:
            quantized = _add_layers(verdict, config)
        except RuntimeError as error:
            if not str(error).startswith(_REQUIRED):
                raise
            verdict.fault = f"start-up would stop: {error}"
    if verdict.ok:
        _add_headers(verdict, config.model_config, quantized)
    return verdict


def _check_vllm() -> None:
    try:
        reason = settings.version_refusal(metadata.version("vllm"))
    except metadata.PackageNotFoundError:
        reason = f"it is not installed: pip install 'vllm=={settings.TESTED_VLLM}.*' (it needs no GPU for this)"
    if reason:
        raise ValueError(f"check builds the model with vLLM, but {reason}")
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None and "ck_moe" not in allowed.split(","):
        raise ValueError(f"VLLM_PLUGINS={allowed} leaves out ck_moe, so vLLM would never call the plugin")


def _add_layers(verdict: Verdict, config: Any) -> dict[str, bool]:
    from vllm_ck_moe import hooks, report
    from vllm_ck_moe.check import build

    with build.built_model(config, verdict.gpu) as model:
        reports, expects_moe = report.describe_model(model), hooks.must_hold_moe_layers(config, config.model_config)
        verdict.groups = report.alike(reports)
        why_none = "does not use vLLM's MoE layer" if expects_moe else "is a dense model"
        verdict.summary = (
            report.summary(reports) if reports else f"ck-moe runs no MoE layers: {verdict.architecture} {why_none}"
        )
        hooks.review(model, expects_moe)
        return build.loads_quantized(model)


def _add_headers(verdict: Verdict, model_config: Any, quantized: dict[str, bool]) -> None:
    try:
        if model_config.hf_overrides:
            raise checkpoint.NotCompared("--hf-overrides changes the config")
        if misfit := checkpoint.find_misfit(model_config.model, model_config.revision, quantized):
            verdict.fault = f"the weights do not fit the config: {misfit}"
    except DamagedShard as error:
        verdict.fault = f"the weights would not load: {error}"
    except checkpoint.NotCompared as reason:
        verdict.notes.append(f"the experts' tensors were not compared with the config: {reason}")
