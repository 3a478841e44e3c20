"""Generate text through vLLM with the plugin. With no GPU, a tiny random model runs on interpreted kernels."""

import argparse
import os
import tempfile
from pathlib import Path

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "Explain in two sentences what a mixture-of-experts model is."


def generate_on_gpu(model: str) -> None:
    from vllm import LLM, SamplingParams

    llm = LLM(model, max_model_len=1024, max_num_seqs=8)
    sampling = SamplingParams(temperature=0, max_tokens=128)
    if getattr(llm.get_tokenizer(), "chat_template", None):
        (reply,) = llm.chat([{"role": "user", "content": PROMPT}], sampling)
    else:
        (reply,) = llm.generate(PROMPT, sampling)
    print(f"\n{model}, with ck-moe's kernels\n> {PROMPT}\n{reply.outputs[0].text}")


def generate_without_gpu() -> None:
    import no_gpu

    no_gpu.activate()
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    print("No GPU found: running a tiny random model through vLLM's engine, with ck-moe's kernels interpreted.")

    from vllm import LLM, SamplingParams

    from tiny_model import make_tiny_model
    from vllm_ck_moe.report import describe_model, summary

    prompt = "mixture of experts"
    with tempfile.TemporaryDirectory() as folder:
        llm = LLM(str(make_tiny_model(Path(folder))), skip_tokenizer_init=True, **no_gpu.ENGINE_OPTIONS)
    # The model has no tokenizer: a token is a byte, and it may choose among lower-case letters and the space.
    letters = list(b" abcdefghijklmnopqrstuvwxyz")
    sampling = SamplingParams(seed=0, max_tokens=16, allowed_token_ids=letters)
    (reply,) = llm.generate({"prompt_token_ids": list(prompt.encode())}, sampling, use_tqdm=False)
    print(summary(*llm.apply_model(describe_model)))
    print(f"> {prompt}\n{bytes(reply.outputs[0].token_ids).decode()}\n(The weights are random, so the text is too.)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help=f"a folder or a Hugging Face name (default: {DEFAULT_MODEL})")
    model = parser.parse_args().model

    import torch

    os.environ["VLLM_CK_MOE"] = "require"
    if torch.cuda.device_count():  # unlike is_available, this leaves CUDA free to start in vLLM's forked workers
        generate_on_gpu(model or DEFAULT_MODEL)
    elif model:
        parser.error(f"running {model} needs a GPU; leave the model out to run a tiny one without")
    else:
        generate_without_gpu()


if __name__ == "__main__":
    main()
