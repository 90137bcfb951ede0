"""Chooses a model's linear layers and their groups, and replaces all of them or none."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from tunefarm.core.dtypes import STORAGE, type_name
from tunefarm.core.errors import InputError, suggestion
from tunefarm.core.operators.contraction.quantization import GROUP_MULTIPLE
from tunefarm.pytorch.quantized.linear import QuantizedLinear, is_conv1d
from tunefarm.pytorch.quantized.rounding import round_to_nearest

log = logging.getLogger("tunefarm")
Layers = dict[nn.Module, list[str]]
"""Each layer has all of its names, since a model may hold one layer in several places."""


def quantize_layers(model: nn.Module, bits: int, group: int | None, skip: Sequence[str], output_layer: bool) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is a {type(model).__name__}; give a torch.nn.Module")
    layers, left = _chosen(model, group, skip, output_layer)
    kept = [f"{_some(names)} stayed as floats, since {reason}" for reason, names in left.items()]
    if not layers:
        cause = "; ".join(kept) or "it holds no linear layer with floats, but for those that are skipped"
        raise InputError(f"nothing in the model can be quantized ({cause}); give a model that holds nn.Linear layers")
    with torch.inference_mode(False):  # The backend compares a tensor from inference mode whole on every call.
        made = {layer: _quantized(layer, names[0], bits, group) for layer, names in layers.items()}
    for layer, names in layers.items():
        for name in names:
            model.set_submodule(name, made[layer])
    smaller = Counter((one.in_features, one.group) for one in made.values() if group and one.group != group)
    notes = [f"{count} with {depth} inputs got groups of {size}" for (depth, size), count in smaller.items()]
    if notes := ([f"a group of {group} does not divide every layer, so {', '.join(notes)}"] if notes else []) + kept:
        log.warning("tunefarm.quantize: %s", "; ".join(notes))


def _chosen(
    model: nn.Module, group: int | None, skip: Sequence[str], output_layer: bool
) -> tuple[Layers, dict[str, list[str]]]:
    """The layers to quantize, and for each reason the names of those that cannot be."""
    layers: Layers = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if name and (isinstance(module, nn.Linear) or is_conv1d(module)):
            layers[module].append(name)
    _check_patterns(skip, [name for names in layers.values() for name in names])
    heads = {one.get_output_embeddings() for one in model.modules() if hasattr(one, "get_output_embeddings")}  # type: ignore[operator]
    uses = Counter(weight for one in model.modules() for weight in one.parameters(recurse=False))
    chosen, left = {}, defaultdict(list)
    for layer, names in layers.items():
        if any(_matches(name, pattern) for name in names for pattern in skip) or (layer in heads and not output_layer):
            continue
        if reason := _obstacle(layer, group, tied=uses[layer.weight] > 1 and layer not in heads):  # type: ignore[index]
            left[reason].append(names[0])
        else:
            chosen[layer] = names
    return chosen, left


def _matches(name: str, pattern: str) -> bool:
    """Whole parts of the name must match, so `layers.1` is not `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _check_patterns(skip: Sequence[str], names: Collection[str]) -> None:
    for pattern in skip:
        if not any(_matches(name, pattern) for name in names):
            near = suggestion(pattern, {*names, *(part for name in names for part in name.split("."))})
            raise InputError(f"skip has {pattern!r}, which names no linear layer; {near or 'see print(model)'}")


def _obstacle(layer: nn.Module, group: int | None, tied: bool) -> str:
    if not (type(layer) is nn.Linear or is_conv1d(layer)):
        return "a subclass of nn.Linear may compute something else"
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
        return "hooks would be lost"
    if tied:
        return "a tied weight would be kept twice"
    if not (weight := _matrix(layer)).numel() or not _fitting_group(len(weight), group):
        return f"no multiple of {GROUP_MULTIPLE} divides {len(weight)} inputs (group=-1 takes any number)"
    return ""


def _fitting_group(depth: int, group: int | None) -> int:
    """The largest that is no larger than the one asked for, or 0."""
    if group is None or depth <= group:
        return depth
    return next((size for size in range(group, 0, -GROUP_MULTIPLE) if depth % size == 0), 0)


def _matrix(layer: nn.Module) -> torch.Tensor:
    """Returns the layer's weight as [K, N]."""
    weight: torch.Tensor = layer.weight.detach()  # type: ignore[operator]
    return weight if is_conv1d(layer) else weight.T


def _quantized(layer: nn.Module, name: str, bits: int, group: int | None) -> QuantizedLinear:
    weight = _matrix(layer)
    if type_name(weight.dtype) not in STORAGE:
        raise InputError(f"{name} is {type_name(weight.dtype)}; convert the model to {', '.join(STORAGE)} first")
    if weight.is_meta:
        raise InputError(f"{name} is on the meta device; load the model's weights first")
    if not all(end.isfinite() for end in (weight.min(), weight.max())):
        raise InputError(f"{name} has a weight that is not finite; repair it, or add the layer to skip")
    rounded = round_to_nearest(weight, bits, _fitting_group(len(weight), group))
    return QuantizedLinear(rounded, getattr(layer, "bias", None), weight.dtype).to(weight.device).train(layer.training)


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
