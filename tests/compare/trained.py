"""A small byte-level MoE, trained on the spot on the standard library's source.

It has EXAONE-MoE's architecture, for which vLLM takes both a clamp and a routed scale from the config. transformers
ignores that clamp, so the model is written out here, which also makes it the reference in float32.
"""

import json
import math
import sysconfig
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from torch.nn import functional
from transformers import PreTrainedTokenizerFast

from vllm_ck_moe.compare.scoring import PASSAGE_TOKENS, Score, places

LAYERS, HEAD, LIMIT, ROUTED_SCALE, THETA, EPSILON = 2, 64, 1.0, 2.5, 10000.0, 1e-5
ARCHITECTURE = "ExaoneMoeForCausalLM"
_BYTES = 256


def standard_library_text():
    root = Path(sysconfig.get_path("stdlib"))
    files = [*sorted(root.glob("*.py")), root / "pydoc_data" / "topics.py"]
    return torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8)


class Model:
    """`weights` has the checkpoint's names, but that each layer's experts are stacked."""

    def __init__(self, weights, top_k=4):
        self.weights, self.top_k = weights, top_k
        # By layer, from the last forward pass.
        self.loads, self.clamped = {}, {}

    @classmethod
    def untrained(cls, device, hidden=512, intermediate=256, experts=16):
        torch.manual_seed(0)
        shapes = {f"self_attn.{part}_proj": (hidden, hidden) for part in "qkvo"} | {"mlp.gate": (experts, hidden)}
        shapes |= {f"mlp.experts.{part}_proj": (experts, intermediate, hidden) for part in ("gate", "up")}
        shapes |= {"mlp.experts.down_proj": (experts, hidden, intermediate)}
        shapes |= {"self_attn.q_norm": (HEAD,), "self_attn.k_norm": (HEAD,)}
        shapes |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
        shapes = {f"model.layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in shapes.items()}
        shapes |= {"model.embed_tokens": (_BYTES, hidden), "lm_head": (_BYTES, hidden), "model.norm": (hidden,)}
        weights = {
            f"{name}.weight": torch.ones(shape) if len(shape) == 1 else torch.randn(shape) / 32
            for name, shape in shapes.items()
        }
        weights |= {_bias_name(layer): torch.zeros(experts) for layer in range(LAYERS)}
        return cls({name: tensor.to(device) for name, tensor in weights.items()})

    def __call__(self, tokens):
        """[batch, length] -> [batch, length, bytes] of log-probabilities."""
        x = functional.embedding(tokens, self.weights["model.embed_tokens.weight"])
        for layer in range(LAYERS):
            name = f"model.layers.{layer}"
            x = x + self._attention(self._norm(x, f"{name}.input_layernorm"), f"{name}.self_attn")
            x = x + self._experts(self._norm(x, f"{name}.post_attention_layernorm"), layer)
        return self._linear(self._norm(x, "model.norm"), "lm_head").float().log_softmax(-1)

    def _linear(self, x, name):
        return functional.linear(x, self.weights[f"{name}.weight"].flatten(0, -2))

    def _norm(self, x, name):
        return functional.rms_norm(x.float(), x.shape[-1:], self.weights[f"{name}.weight"], EPSILON)

    def _attention(self, x, name):
        q, k, v = (self._linear(x, f"{name}.{part}_proj").unflatten(-1, (-1, HEAD)).transpose(1, 2) for part in "qkv")
        q, k = _rotate(self._norm(q, f"{name}.q_norm")), _rotate(self._norm(k, f"{name}.k_norm"))
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self._linear(attended.transpose(1, 2).flatten(2), f"{name}.o_proj")

    def _experts(self, x, layer):
        """Every expert sees every token, which at this size is quicker than sorting them."""
        name = f"model.layers.{layer}.mlp"
        scores = self._linear(x, f"{name}.gate").float().sigmoid()
        ids = (scores + self.weights[_bias_name(layer)]).topk(self.top_k).indices
        chosen = torch.zeros_like(scores).scatter(-1, ids, 1)
        routes = ROUTED_SCALE * functional.normalize(scores * chosen, p=1, dim=-1)
        gate, up = (
            self._linear(x, f"{name}.experts.{part}_proj").unflatten(-1, (scores.shape[-1], -1))
            for part in ("gate", "up")
        )
        self.loads[layer] = chosen.mean((0, 1))
        if not torch.is_grad_enabled():
            self.clamped[layer] = ((gate > LIMIT) | (up.abs() > LIMIT))[chosen.bool()].float().mean().item()
        hidden = functional.silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT) * routes[..., None].to(up.dtype)
        return hidden.flatten(2) @ self.weights[f"{name}.experts.down_proj.weight"].mT.flatten(0, 1)

    def loss(self, tokens):
        return -self(tokens[:, :-1]).gather(-1, tokens[:, 1:, None]).mean()

    def train(self, steps, batch=32, rate=1.5e-3):
        learned = [tensor.requires_grad_() for name, tensor in self.weights.items() if name.endswith("weight")]
        device = learned[0].device
        text, offsets = standard_library_text().to(device), torch.arange(PASSAGE_TOKENS + 1, device=device)
        optimizer = torch.optim.AdamW(learned, betas=(0.9, 0.95), fused=True)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 30, math.cos(step / steps * math.pi / 2))
            tokens = text[torch.randint(len(text) - len(offsets), (batch, 1), device=device) + offsets].long()
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = self.loss(tokens)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(learned, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            for layer, loads in self.loads.items():  # so that every expert has work
                self.weights[_bias_name(layer)] += 0.003 * (loads.mean() - loads).sign()
        return Model({name: tensor.detach().cpu() for name, tensor in self.weights.items()}, self.top_k)

    @torch.no_grad()
    def scores(self, passages):
        logprobs = [self(torch.tensor([passage]))[0] for passage in passages]
        steps = {place: logprobs[place.passage][place.position - 1] for place in places(passages)}
        return {
            place: Score(step[passages[place.passage][place.position]].item(), step.argmax().item())
            for place, step in steps.items()
        }

    def save(self, folder, quantizer=None, **overrides):
        """Write a checkpoint in bfloat16, or with quantized experts. Returns the model that it stands for."""
        stored, exact = {}, {}
        for name, tensor in self.weights.items():
            tensor = tensor.bfloat16() if name.endswith("weight") else tensor
            if tensor.ndim < 3:
                stored[name], exact[name] = tensor, tensor.float()
                continue
            pairs = [quantizer(matrix.float()) if quantizer else ({"weight": matrix}, matrix) for matrix in tensor]
            exact[name] = torch.stack([matrix for _, matrix in pairs]).float()
            for expert, (parts, _) in enumerate(pairs):
                module = name.replace(".experts.", f".experts.{expert}.").removesuffix(".weight")
                stored |= {f"{module}.{suffix}": part.contiguous().clone() for suffix, part in parts.items()}
        folder.mkdir()
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
        quantization = {"quantization_config": quantizer.config} if quantizer else {}
        (folder / "config.json").write_text(json.dumps(self._config() | quantization | overrides))
        _byte_tokenizer().save_pretrained(folder)
        return Model(exact, self.top_k)

    def _config(self):
        experts, hidden, intermediate = self.weights["model.layers.0.mlp.experts.down_proj.weight"].shape
        return {
            "architectures": [ARCHITECTURE],
            "model_type": "exaone_moe",
            "dtype": "bfloat16",
            "vocab_size": _BYTES,
            "bos_token_id": 0,
            "eos_token_id": 0,
            "hidden_size": hidden,
            "num_hidden_layers": LAYERS,
            "layer_types": ["full_attention"] * LAYERS,
            "num_attention_heads": hidden // HEAD,
            "num_key_value_heads": hidden // HEAD,
            "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
            "rms_norm_eps": EPSILON,
            "first_k_dense_replace": 0,
            "num_experts": experts,
            "num_experts_per_tok": self.top_k,
            "num_shared_experts": 0,
            "moe_intermediate_size": intermediate,
            "routed_scaling_factor": ROUTED_SCALE,
            "swiglu_limits": [LIMIT] * LAYERS,
        }


def _bias_name(layer):
    return f"model.layers.{layer}.mlp.e_score_correction_bias"


def _rotate(x):
    positions, pairs = (torch.arange(count, device=x.device) for count in (x.shape[-2], HEAD // 2))
    angles = positions[:, None] * THETA ** (-2 * pairs / HEAD)
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _byte_tokenizer():
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(_BYTES)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.ByteFallback()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
