"""What `check` says of each model and deployment."""

import re

import pytest

from ck_moe.tables import SHIPPED
from tests.check.jobs import OWN_TABLE
from tests.conftest import HAS_GPU

pytestmark = pytest.mark.xdist_group("check")

FP8_BLOCKS = "fp8 weights in 128 x 128 blocks, bfloat16 or fp8 activations"


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("qwen3", "128 of 128 experts, top-8, 2048 x 768, bfloat16"),
        ("tp", "128 of 128 experts, top-8, 2048 x 384, bfloat16"),
        ("ep", "16 of 128 experts, top-8, 2048 x 768, bfloat16"),
        ("server's own", "128 of 128 experts, top-8, 2048 x 768, bfloat16"),
        ("qwen3-fp8", f"128 of 128 experts, top-8, 2048 x 768, {FP8_BLOCKS}"),
        ("online", "128 of 128 experts, top-8, 2048 x 768, fp8 weights per tensor, bfloat16 or fp8 activations"),
    ],
)
def test_taken(outcomes, name, shape):
    outcome = outcomes[name]
    assert (outcome.status, outcome.stderr, outcome.group["shape"], outcome.group["fused"]) == (0, "", shape, True)
    assert outcome.group["layers"] == [f"model.layers.{layer}.mlp.experts" for layer in range(4)]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("qwen3-nvfp4", "no kernels for the weights of ModelOptNvFp4FusedMoE"),
        ("1025-experts", "1025 experts are over the limit of 1024"),
        ("lora", "LoRA"),
        ("off", "VLLM_CK_MOE=off"),
        ("A100", "not sm80"),
        ("AMD Instinct MI300X VF", "not gfx942"),
    ],
)
def test_handed_back(outcomes, name, reason):
    outcome = outcomes[name]
    assert (outcome.status, outcome.json["ok"], outcome.group["experts"]) == (1, False, False)
    assert reason in outcome.group["refusal"]


def test_dense_layers_are_not_counted(outcomes):
    assert outcomes["deepseek-v3"].group["layers"] == ["model.layers.3.mlp.experts", "model.layers.4.mlp.experts"]
    dense = outcomes["dense"]
    assert (dense.status, dense.json["groups"]) == (1, [])
    assert dense.json["summary"] == "ck-moe runs no MoE layers: Qwen3ForCausalLM is a dense model"


def test_fp4_experts_under_an_fp8_config_and_layers_that_route_by_token_id(outcomes):
    hashed, others = outcomes["deepseek-v4"].json["groups"]
    assert [(len(group["layers"]), group["routing"]) for group in (hashed, others)] == [(1, False), (2, True)]
    assert (
        others["shape"] == "256 of 256 experts, top-6, 4096 x 2048, mxfp4 weights in groups of 32, bfloat16 activations"
    )


def test_mistrals_own_config(outcomes):
    assert outcomes["mistral"].group["shape"] == "128 of 128 experts, top-4, 7168 x 4096, bfloat16"


def test_an_all_to_all_library_need_not_be_installed(outcomes):
    group = outcomes["low latency"].group
    assert group["shape"] == f"32 of 256 experts, top-8, 7168 x 2048, {FP8_BLOCKS}"
    assert (group["kernels"], group["table_name"]) == ("batched by expert, dispatched in fp8", None)


def test_a_table_goes_by_the_gpus_size_and_not_by_its_name(outcomes):
    shipped = str(SHIPPED / "sm90x132-16bit-e128-k8-h2048-i768.json")
    assert outcomes["qwen3"].group["table"] == outcomes["NVIDIA H200 NVL"].group["table"] == shipped
    h20 = outcomes["NVIDIA H20-3e"].group
    assert (h20["table"], h20["kernels"]) == (None, "tiles: rule of thumb")
    assert h20["table_name"] == "sm90x78-16bit-e128-k8-h2048-i768.json"


def test_the_users_own_table(jobs, outcomes):
    assert outcomes["own table"].group["table"] == f"{jobs['own table'][-1]['VLLM_CK_MOE_CONFIGS']}/{OWN_TABLE}"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tp of 3", r"attention heads \(32\) must be divisible by tensor parallel size \(3\)$"),
        ("two tps", "--tp 2 contradicts --tensor-parallel-size 4$"),
        ("cut blocks", "gets 48 of the intermediate size 768.*tensor-parallel sizes: 1, 2, 3, 4, 6, 8, 12$"),
        ("typo", "unrecognized arguments: --enable-lorry$"),
        ("damaged table", r"tuned table .*damaged/.*-i96\.json is not valid JSON: Expecting"),
        ("unknown", "has model type `novel` but Transformers does not recognize"),
        ("pointers", "model.safetensors is only a Git LFS pointer: run `git lfs pull`$"),
        ("code only", "only with code from the checkpoint, which check never runs$"),
    ],
)
def test_no_verdict(outcomes, name, message):
    assert re.search(message, outcomes[name].error), outcomes[name].error


def test_a_checkpoints_code_never_runs(jobs, outcomes):
    assert outcomes["known type with code"].group["shape"].startswith("8 of 8 experts")
    assert not any((jobs[name][0] / "ran").exists() for name in ("known type with code", "code only"))


@pytest.mark.parametrize(
    ("name", "misfit"),
    [
        (
            "misleading",
            r"model\.layers\.1\.mlp\.experts\S+ is BF16, but by the config vLLM builds that layer quantized",
        ),
        ("missing expert", r"model\.layers\.0\.mlp\.experts\.5\.up_proj\.weight is missing"),
    ],
)
def test_weights_that_do_not_fit_the_config(outcomes, name, misfit):
    outcome = outcomes[name]
    assert (outcome.status, outcome.json["ok"]) == (1, False)
    assert re.fullmatch(f"ck-moe: the weights do not fit the config: {misfit}\n", outcome.stderr)


def test_a_shard_that_is_cut_short_fails_the_check(outcomes):
    outcome = outcomes["cut short"]
    assert (outcome.status, outcome.json["ok"]) == (1, False)
    assert re.match(r"ck-moe: the weights would not load: \S+model\.safetensors is cut short", outcome.stderr)


def test_a_config_alone_is_enough_and_the_report_says_so(jobs, outcomes):
    reason = f"{jobs['qwen3'][0]} has no safetensors files"
    assert outcomes["qwen3"].json["notes"] == [f"the experts' tensors were not compared with the config: {reason}"]


def rows(outcome):
    return [" ".join(line.split()) for line in outcome.stdout.splitlines() if line]


def test_the_table_for_people(outcomes):
    shown = rows(outcomes["for people"])
    assert shown[4:8] == [
        "Layers model.layers.{0-2,4,6}.mlp.experts",
        "Verdict ck-moe routing and experts, fused",
        "Experts 128 of 128 experts, top-8, 2048 x 768, bfloat16",
        f"Tiles tuned table {SHIPPED}/sm90x132-16bit-e128-k8-h2048-i768.json",
    ]
    assert shown[-1] == "ck-moe runs 5 of 5 MoE layers"


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_with_no_gpu_an_h100_is_assumed_and_each_kind_of_layer_is_shown(outcomes):
    shown = rows(outcomes["mixed for people"])
    assert shown[1] == "GPU H100 (sm90x132), assumed, as no GPU was found"
    assert shown[7:10] == [
        "Tiles rule of thumb; no table sm90x132-fp8_128x128_a8-e4-k2-h256-i384.json",
        "12 bits no: the weights are quantized",
        "Layers model.layers.1.mlp.experts",
    ]
    assert shown[-1] == "ck-moe runs 2 of 2 MoE layers, 1 in 12 bits"
