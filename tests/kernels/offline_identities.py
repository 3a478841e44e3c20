"""Counts the kernels that the tuner's candidates launch: by Triton's keys, by the tuner's, and by both."""

import json

import triton

from ck_moe.rule_of_thumb import guess_plan
from tests.kernels.offline import TARGETS, CompileOnlyDriver
from tests.tune.targets import target
from vllm_ck_moe.tune.candidates import challengers
from vllm_ck_moe.tune.compiler import identity

if __name__ == "__main__":
    triton.runtime.driver.set_active(CompileOnlyDriver(TARGETS["sm90"][0]))
    asked, pairs = [], set()
    triton.knobs.runtime.jit_cache_hook = lambda **event: asked.append((event["fn"].name, event["key"])) or True
    layer = target("fp8-block")
    for tokens in (1, 2, 8, 16, 32, 256, 4096):
        for plan in challengers(layer.problem, tokens, guess_plan(layer.problem, tokens), []):
            for launch in layer.launches(tokens, plan):
                launch.compile()
                pairs.add((asked[-1], identity(launch)))
    print(json.dumps([*(len(set(keys)) for keys in zip(*pairs, strict=True)), len(pairs)]))
