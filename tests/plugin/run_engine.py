"""Run vLLM's engine with no GPU on each job in a JSON file, and write the results back to it.

A process of its own keeps the engine's changes to torch away from the other tests.
"""

import collections
import json
import sys
from pathlib import Path

import no_gpu

_calls = collections.Counter()


class KernelCounter:
    """A worker extension, so that each rank counts its own calls."""

    def count_kernel_calls(self):
        import ck_moe
        from ck_moe import moe

        def counted(name):
            return lambda *args, **kwargs: (_calls.update([name]), getattr(moe, name)(*args, **kwargs))[1]

        _calls.clear()
        ck_moe.fused_moe, ck_moe.fused_experts = counted("fused_moe"), counted("fused_experts")

    def kernel_calls(self):
        return dict(_calls)


def run(model, prompts, options):
    from vllm import LLM, ModelRegistry, SamplingParams

    # Given the class, vLLM does not start a process to inspect it.
    (architecture,) = json.loads(Path(model, "config.json").read_text())["architectures"]
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())
    extension = "tests.plugin.run_engine.KernelCounter"
    llm = LLM(model, skip_tokenizer_init=True, worker_extension_cls=extension, **no_gpu.ENGINE_OPTIONS, **options)
    llm.collective_rpc("count_kernel_calls")
    sampling = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    scored = []
    for reply in llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False):
        tokens = [*reply.prompt_token_ids, *reply.outputs[0].token_ids]
        steps = [*reply.prompt_logprobs[1:], *reply.outputs[0].logprobs]
        scored.append((tokens, [step[token].logprob for token, step in zip(tokens[1:], steps, strict=True)]))
    result = {"scored": scored, "calls": llm.collective_rpc("kernel_calls")}
    llm.llm_engine.engine_core.shutdown()
    return result


if __name__ == "__main__":
    no_gpu.activate()
    path = Path(sys.argv[1])
    path.write_text(json.dumps({name: run(**job) for name, job in json.loads(path.read_text()).items()}))
