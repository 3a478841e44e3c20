"""What 12 bits do to a real model's experts: to the weights, and to each layer's output on a real prompt.

With no GPU, run it under TRITON_INTERPRET=1.
"""

from typing import Any

import torch
import typer
from rich.progress import track
from transformers import AutoModelForCausalLM, AutoTokenizer

import ck_moe
from ck_moe import reference

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The river rose all night, and by morning the lower fields were under water."


def expert_calls(name: str) -> list[tuple[torch.Tensor, ...]]:
    """Each layer's w13, w2, input, ids and routing weights, as transformers runs the prompt."""
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    calls: list[tuple[torch.Tensor, ...]] = []
    for module in model.modules():
        if isinstance(getattr(module, "gate_up_proj", None), torch.Tensor):
            module.register_forward_pre_hook(
                lambda held, args: calls.append((held.gate_up_proj, held.down_proj, *args))
            )
    model(**AutoTokenizer.from_pretrained(name)(PROMPT, return_tensors="pt"))
    return calls


def weight_changes(stack: torch.Tensor) -> tuple[int, float]:
    """How many weights move, and the furthest move as a share of its row's largest."""
    moves = (ck_moe.unpack_weights(ck_moe.pack_weights(stack)).float() - stack.float()).abs()
    return int(moves.count_nonzero()), float((moves.amax(-1) / stack.abs().amax(-1)).nan_to_num().max())


def output_changes(
    w13: torch.Tensor, w2: torch.Tensor, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
) -> dict[str, float]:
    """Relative L2 errors against float64 on the original weights."""
    routes = weights, ids
    rest = ck_moe.Activation.named("silu"), weights, ids
    exact = reference.fused_experts(x, w13, w2, *rest)
    moved = reference.quantized_experts(x, ck_moe.pack_weights(w13), ck_moe.pack_weights(w2), ck_moe.TWELVE_BIT, *rest)
    plain, packed = (ck_moe.fused_experts(x, ck_moe.prepare_experts(w13, w2, pack=p), *routes) for p in (False, True))
    outputs = {"12-bit weights in float64": moved, "16-bit kernels": plain, "12-bit kernels": packed}
    errors = {f"error of {name}": reference.relative_error(out, exact).overall for name, out in outputs.items()}
    return errors | {"share of the two kernels' outputs that differ": float((plain != packed).double().mean())}


@torch.no_grad()
def main(model: str = GRANITE, tokens: int = 4) -> None:
    """MODEL must have SiLU experts with no biases. The outputs are those of the prompt's last TOKENS tokens."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    changes: list[tuple[int, float]] = []
    weights, layers = 0, []
    for w13, w2, *rows in track(expert_calls(model), "Layers"):
        stacks = [stack.to(device) for stack in (w13, w2)]
        x, ids, routing_weights = (each[-tokens:].to(device) for each in rows)
        weights += w13.numel() + w2.numel()
        changes += map(weight_changes, stacks)
        layers.append(output_changes(stacks[0], stacks[1], x, routing_weights.float(), ids.int()))
    counts, moves = zip(*changes, strict=True)
    print(f"{sum(counts) / weights:.4%} of {weights:,} weights move, by at most {max(moves):.3g} of the row's largest")
    for name in layers[0]:
        values = torch.tensor([layer[name] for layer in layers])
        print(f"{name}: mean {values.mean():.4g}, worst of {len(layers)} layers {values.max():.4g}")


if __name__ == "__main__":
    typer.run(main)
