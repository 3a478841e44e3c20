"""The twins of `softmax` and `smooth_quant`."""

import torch
import torch.nn.functional as F


def softmax(
    x: torch.Tensor,
    dims: int | tuple[int, ...] | list[int] = (-1,),
    alpha: float = 1.0,
    beta: float = 0.0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """A new tensor: `out` is only read."""
    missing = x.isnan()
    logits = x.double().masked_fill(missing, -torch.inf)
    powers = (logits - logits.amax(dims, keepdim=True)).exp() if x.numel() else logits
    result = alpha * (powers / powers.sum(dims, keepdim=True)).masked_fill(missing, torch.nan)
    return result if out is None or beta == 0 else result + beta * out.double()


def smooth_quant(
    x: torch.Tensor,
    smoothing: torch.Tensor,
    ids: torch.Tensor | None = None,
    *,
    dtype: torch.dtype = torch.int8,
    group: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes in `dtype`, and float64 scales. Where all values are zero, so is the scale."""
    if ids is None:
        values = x.double() * smoothing.double()
    else:
        known = (ids >= 0) & (ids < len(smoothing))
        values = (x.double()[:, None] * smoothing.double()[ids * known]).masked_fill(~known[..., None], 0)
    width = x.shape[1]
    groups = F.pad(values, (0, -width % (group or width))).unflatten(-1, (-1, group or width))
    scales = groups.abs().amax(-1) / (torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)).max
    scaled = (groups / scales.masked_fill(scales == 0, 1)[..., None]).flatten(-2)[..., :width]
    codes = (scaled if dtype.is_floating_point else scaled.round()).to(dtype)
    return codes, scales if group else scales.squeeze(-1)
