"""Rounds a weight to the nearest integers, with a scale and a zero for each group."""

import torch

from tunefarm.formats.integer_weights import QuantizedWeight

_PANEL_WEIGHTS = 1 << 22


def round_to_nearest(weight: torch.Tensor, bits: int, group: int) -> QuantizedWeight:
    """Takes a weight [K, N]. Its scales are exact in its own type, and no weight moves by more than half of one."""
    panels = [_rounded(one, bits, group) for one in torch.split(weight, max(1, _PANEL_WEIGHTS // len(weight)), 1)]
    q, scales, zeros = (torch.cat(part, dim=1).cpu().numpy() for part in zip(*panels, strict=True))
    return QuantizedWeight(weights=f"int{bits}", group=group, q=q, scales=scales, zeros=zeros)


def _rounded(weight: torch.Tensor, bits: int, group: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    largest, groups = (1 << bits) - 1, weight.float().reshape(-1, group, weight.shape[1])
    # The zero is itself one of the integers, so each group's range must hold 0.
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    scales = _rounded_up(high / largest - low / largest, weight.dtype)
    zeros = (-low / scales).round()
    q = (groups / scales).round_().add_(zeros).clamp_(0, largest)
    return q.flatten(0, 1).to(torch.uint8), scales.squeeze(1), zeros.squeeze(1).to(torch.uint8)


def _rounded_up(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A smaller scale would clip the ends of its range. A group of zeros gets 1."""
    nearest = scales.to(dtype)
    above = torch.nextafter(nearest, torch.full_like(nearest, torch.inf))
    return torch.where(nearest < scales, above, nearest).float().masked_fill(scales == 0, 1)
