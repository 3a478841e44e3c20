"""Finding the routed experts' matrices among a checkpoint's tensors, and checking them against its config."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from ck_moe_weights.architectures import AT_LOAD, Architecture
from ck_moe_weights.marker import Matrix, name_pattern
from ck_moe_weights.shards import Tensor

# Anchored, which keeps out vision towers, `mtp.*` and shared experts.
_LAYER = re.compile(r"(?:(?:model|language_model|backbone|thinker|llm)\.)*layers\.([0-9]+)\.")
_BLOCK = r"(?:(?:mlp|block_sparse_moe|feed_forward|mixer|ffn|moe)\.)?"
_ROUTER = re.compile(rf"{_BLOCK}(?:gate|router)(?:\.\w+)?\.weight")
_PARTS = {
    **dict.fromkeys(("gate_proj", "w1"), "gate"),
    **dict.fromkeys(("up_proj", "w3"), "up"),
    **dict.fromkeys(("gate_up_proj", "w13", "input_linear"), "gate_up"),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), "down"),
}
_UNNAMED_STACK = r"block_sparse_moe\.(?=\w+_linear)|moe\."  # Granite's and Step's
_MATRIX = re.compile(
    rf"(?P<module>(?:{_BLOCK}experts\.(?:(?P<expert>[0-9]+)\.)?|{_UNNAMED_STACK})(?P<part>{'|'.join(_PARTS)}))"
    r"(?P<suffix>|[._]weight|\.weight_packed|\.qweight|_blocks)"
)
FLOATS = ("BF16", "F16", "F32")
_SCALES = (".weight_scale", ".weight_scale_inv", ".scale", ".scales", ".qscale_weight")
_STACK_SCALES = ("_scale", "_scale_inv", "_scales", "_weight_scale", "_weight.scale")
_NVFP4_SCALES = (".weight_scale_2", ".weight_global_scale", "_weight_scale_2", "_weight.scale2")


@dataclass(frozen=True, slots=True)
class _Found:
    tensor: Tensor
    module: str
    expert: int | None
    part: str
    suffix: str


def find_matrices(architecture: Architecture, tensors: Collection[Tensor], pack: bool) -> dict[str, Matrix]:
    """By tensor name. Raises ValueError naming a tensor that is missing, repeated or not as the config says."""
    names = {tensor.name for tensor in tensors}
    matrices: dict[str, Matrix] = {}
    kinds: dict[Matrix, Matrix] = {}
    for layer, found in _by_layer(architecture, tensors).items():
        for each in found:
            if each.tensor.name in matrices:
                raise ValueError(f"{each.tensor.name} is in two shards")
            _check_scales(architecture, each, names)
            matrix = _matrix(architecture, each, pack)
            matrices[each.tensor.name] = kinds.setdefault(matrix, matrix)
        _check_complete(architecture, layer, found)
        _check_alike(found, names)
    return matrices


def layer_number(name: str) -> int | None:
    """Of a tensor or module of the language model."""
    return int(start[1]) if (start := _LAYER.match(name)) else None


def _by_layer(architecture: Architecture, tensors: Collection[Tensor]) -> dict[int, list[_Found]]:
    found, routers, present = defaultdict(list), {}, set()
    for tensor in tensors:
        if not (start := _LAYER.match(tensor.name)):
            continue
        layer, rest = int(start[1]), tensor.name[start.end() :]
        if architecture.layers and layer >= architecture.layers:
            continue
        present.add(layer)
        if match := _MATRIX.fullmatch(rest):
            expert = int(match["expert"]) if match["expert"] else None
            module = start[0] + match["module"]
            found[layer].append(_Found(tensor, module, expert, _PARTS[match["part"]], match["suffix"]))
        elif _ROUTER.fullmatch(rest):
            routers[layer] = tensor.name
    if not found:
        raise ValueError(f"no tensor is named as the experts of {architecture.family} are; {AT_LOAD}")
    if (absent := next((layer for layer in range(architecture.layers or 0) if layer not in present), None)) is not None:
        raise ValueError(f"layers.{absent} has no tensors, though the config has {architecture.layers} layers")
    if bare := routers.keys() - found.keys():
        raise ValueError(f"the experts that {routers[min(bare)]} routes to are missing")
    return found


def _matrix(architecture: Architecture, found: _Found, pack: bool) -> Matrix:
    tensor, sizes, stacked = found.tensor, architecture.shape, found.expert is None
    outputs, inputs = sizes.intermediate * (2 if found.part == "gate_up" else 1), sizes.hidden
    if found.part == "down":
        outputs, inputs = inputs, outputs
    transposed = stacked and architecture.transposed and found.suffix != "_blocks"
    allowed = _shapes(found.suffix, tensor.dtype, outputs, inputs)
    if not allowed:
        raise ValueError(f"no kernel runs {tensor.dtype} weights such as {tensor.name}, so converting gains nothing")
    stack = (sizes.experts,) if stacked else ()
    allowed = [stack + (shape[::-1] if transposed else shape) for shape in allowed]
    if tensor.shape not in allowed:
        swapped = (*tensor.shape[:-2], *tensor.shape[:-3:-1]) in allowed
        raise ValueError(
            f"{tensor.name} is {tensor.dtype} {list(tensor.shape)}, but {architecture.family} with this config has "
            + " or ".join(str(list(shape)) for shape in allowed)
            + (": it is saved in the other orientation, which vLLM does not load" if swapped else "")
        )
    if pack and tensor.dtype != "BF16":
        raise ValueError(f"only bfloat16 experts can be packed, and {tensor.name} is {tensor.dtype}: drop --pack")
    if pack and inputs % 2:
        raise ValueError(f"only rows of even length can be packed, and {tensor.name} has {inputs}: drop --pack")
    in_out = transposed != (found.suffix == ".qweight")
    return Matrix(name_pattern(tensor.name), found.part, tensor.shape, in_out, pack)


def _shapes(suffix: str, dtype: str, outputs: int, inputs: int) -> list[tuple[int, ...]]:
    """How the formats that the kernels run store one matrix, told apart by name and dtype."""
    whole, nibbles, words = (outputs, inputs), (outputs, inputs // 2), (outputs, -(-inputs // 8))
    forms: dict[str, list[tuple[int, ...]]]
    if suffix == ".qweight":
        forms = {"I32": [words[::-1], (inputs, outputs // 8)]}  # GPTQ, AWQ
    elif suffix == ".weight_packed":
        forms = {"I32": [words], "U8": [nibbles]}
    elif suffix == "_blocks":
        forms = {"U8": [(outputs, inputs // 32, 16)]}
    else:
        forms = {"I8": [whole, nibbles], "U8": [nibbles], **{each: [whole] for each in (*FLOATS, "F8_E4M3")}}
    return forms.get(dtype, [])


def _check_scales(architecture: Architecture, found: _Found, names: set[str]) -> None:
    if found.tensor.dtype in FLOATS:
        return
    nvfp4 = any(found.module + suffix in names for suffix in _NVFP4_SCALES)
    if nvfp4 or not architecture.known_quantization:
        kind = "NVFP4" if nvfp4 else architecture.quant_method
        raise ValueError(f"no kernel runs {kind} weights such as {found.tensor.name}, so converting gains nothing")
    if not any(found.module + suffix in names for suffix in _SCALES + _STACK_SCALES):
        raise ValueError(f"the scales of {found.tensor.name} are missing")


def _check_complete(architecture: Architecture, layer: int, found: list[_Found]) -> None:
    """Each expert has each of its matrices once."""
    count, given = architecture.shape.experts, defaultdict(list)
    for each in found:
        if each.expert is not None and each.expert >= count:
            raise ValueError(f"{each.tensor.name} is one too many: the config has {count} experts")
        for part in ("gate", "up") if each.part == "gate_up" else (each.part,):
            for expert in range(count) if each.expert is None else (each.expert,):
                given[expert, part].append(each)
    for expert in range(count):
        for part in ("gate", "up", "down") if architecture.shape.gated else ("up", "down"):
            if len(holders := given.get((expert, part), [])) > 1:
                raise ValueError(f"{holders[0].tensor.name} and {holders[1].tensor.name} hold the same matrix")
            if not holders:
                peer = next((each for each in found if each.part == part), None)
                name = peer.tensor.name.replace(f"experts.{peer.expert}.", f"experts.{expert}.") if peer else None
                raise ValueError(f"{name or f'the {part} matrix of the experts in layers.{layer}'} is missing")


def _check_alike(found: list[_Found], names: set[str]) -> None:
    """What one expert of a layer has beside a matrix, all have. vLLM would leave the gap unnoticed."""
    for suffix in (".qzeros", ".weight_zero_point", ".bias"):
        for part in {each.part for each in found}:
            wanted = {each.module + suffix for each in found if each.part == part}
            if (missing := wanted - names) and missing != wanted:
                raise ValueError(f"{min(missing)} is missing")
