"""Builds a causal language model of transformers from a GPTQ or AWQ checkpoint.

transformers loads the floats itself, since it alone knows a model's old names, tied weights and computed buffers. In
the place of each quantized weight it is given a placeholder, one number with strides of 0, whose address then shows
which layer that is.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from tunefarm.core.dtypes import DType
from tunefarm.core.errors import InputError
from tunefarm.formats.checkpoints.folder import Checkpoint
from tunefarm.formats.checkpoints.settings import read_object
from tunefarm.pytorch.quantized.linear import QuantizedLinear, as_tensor, is_conv1d

log = logging.getLogger("tunefarm")
_MISMATCH = "check that config.json and the weights are of one model"


class ScaledActivation(nn.Module):
    """AWQ scales a layer's weights up, and divides its inputs here if no layer before it can take the factors."""

    def __init__(self, activation: nn.Module, scales: torch.Tensor) -> None:
        super().__init__()
        self.activation, self.scales = activation, nn.Parameter(scales, requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.activation(x) / self.scales
        return result


def load_model(checkpoint: Checkpoint, wanted: DType | None, device: Any) -> nn.Module:
    folder, device = checkpoint.folder, _checked_device(device)
    meta_model, generation = _meta_model(folder), _generation_config(folder)
    if expert := next((name for name in checkpoint.layers if ".experts." in name), None):
        raise InputError(
            f"{folder} is a mixture of experts, with {expert!r} quantized, which tunefarm does not load; "
            "use a dense model"
        )
    dtype = getattr(torch, wanted or str(checkpoint.layer(checkpoint.layers[0]).scales.dtype))
    with torch.inference_mode(False):  # The backend compares a tensor from inference mode whole on every call.
        floats = {name: _converted(as_tensor(checkpoint.tensors.read(name)), dtype) for name in checkpoint.others}
        layers = {
            name: QuantizedLinear(checkpoint.layer(name), floats.get(f"{name}.bias"), dtype).to(device)
            for name in checkpoint.layers
        }
        placeholders = _placeholders(meta_model, layers)
        given = floats | {f"{name}.weight": one for name, one in placeholders.items()}
        model, unused = _from_tensors(folder, meta_model, given, dtype)
        _put_layers(folder, model, layers, placeholders)
        scaled = {name: floats.get(name) for name in unused if name.endswith(".scales")}
        _put_scaled_activations(folder, model, scaled)
        model.to(device).eval()
    if unused := unused - {*scaled, *(f"{name}.bias" for name in layers)}:
        log.warning("%s has %d tensors that the model does not use, such as %r", folder, len(unused), min(unused))
    model.name_or_path = model.config.name_or_path = str(folder)
    model.generation_config = generation or model.generation_config
    loaded: nn.Module = model
    return loaded


def _checked_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"PyTorch cannot use the device {device!r} ({_cause(error)}); give cpu or cuda") from None


def _meta_model(folder: Path) -> Any:
    """The model with no memory behind its weights. No code from the folder is run."""
    settings = read_object(path := folder / "config.json")
    settings.pop("quantization_config", None)
    if not isinstance(kind := settings.get("model_type"), str) or kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{path} has the model_type {kind!r}, which transformers {transformers.__version__} does not have; "
            "upgrade transformers, since a checkpoint's own code is never run"
        )
    if (config_class := transformers.CONFIG_MAPPING[kind]) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{path} is of {kind}, which is no causal language model; use tunefarm.read_quantized")
    with _blamed_on(path), torch.device("meta"):
        build: Any = transformers.AutoModelForCausalLM.from_config
        return build(config_class.from_dict(settings), trust_remote_code=False)


def _generation_config(folder: Path) -> Any:
    if not (path := folder / "generation_config.json").exists():
        return None
    settings = read_object(path)
    with _blamed_on(path):
        return transformers.GenerationConfig.from_dict(settings)


def _converted(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """float32 is left to transformers, since some models keep a few tensors so."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float32 else tensor


def _placeholders(meta_model: nn.Module, layers: Mapping[str, QuantizedLinear]) -> dict[str, torch.Tensor]:
    transposed = {name.rpartition(".")[2] for name, one in meta_model.named_modules() if is_conv1d(one)}
    made = {}
    for name, layer in layers.items():
        one = torch.zeros((), dtype=layer.dtype).expand(layer.out_features, layer.in_features)
        made[name] = one.T if name.rpartition(".")[2] in transposed else one
    return made


def _from_tensors(
    folder: Path, meta_model: Any, tensors: dict[str, torch.Tensor], dtype: torch.dtype
) -> tuple[Any, set[str]]:
    """The model, and the names of the tensors that it has no place for."""
    options = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with _blamed_on(folder), _quiet_transformers():
        model, found = type(meta_model).from_pretrained(None, config=meta_model.config, state_dict=tensors, **options)
    if found["mismatched_keys"]:
        name, theirs, ours = min(found["mismatched_keys"])
        raise InputError(f"{folder} has {name!r} as {list(theirs)}, but the model takes {list(ours)}; {_MISMATCH}")
    if missing := found["missing_keys"]:
        raise InputError(f"{folder} lacks {len(missing)} of the model's tensors, such as {min(missing)!r}; {_MISMATCH}")
    return model, set(found["unexpected_keys"])


def _put_layers(
    folder: Path, model: nn.Module, layers: Mapping[str, QuantizedLinear], placeholders: Mapping[str, torch.Tensor]
) -> None:
    names = {one.data_ptr(): name for name, one in placeholders.items()}
    unplaced = set(layers)
    for place, old in list(model.named_modules(remove_duplicate=False)):
        weight = dict(old.named_parameters(recurse=False)).get("weight")
        if weight is None or (name := names.get(weight.data_ptr())) is None:
            continue
        if not (isinstance(old, nn.Linear) or is_conv1d(old)):
            raise InputError(f"{folder} has quantized weights for {place}, which is not a linear layer; {_MISMATCH}")
        if old.bias is None and (bias := layers[name].bias) is not None and not bias.any():
            layers[name].bias = None  # Older AutoGPTQ gave every layer a bias.
        model.set_submodule(place, layers[name])
        unplaced.discard(name)
    if unplaced:
        raise InputError(f"{folder} has the layer {min(unplaced)!r}, for which the model has no place; {_MISMATCH}")


def _put_scaled_activations(folder: Path, model: Any, scaled: Mapping[str, torch.Tensor | None]) -> None:
    modules = dict(model.named_modules())
    for name, scales in scaled.items():
        activation = modules.get(place := name.removesuffix(".scales"))
        if activation is None or scales is None or scales.dim() != 1:
            raise InputError(f"{folder} has {name!r}, for which the model has no place; {_MISMATCH}")
        model.set_submodule(place, ScaledActivation(activation, scales.to(model.dtype)))


@contextlib.contextmanager
def _blamed_on(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # transformers refuses a wrong setting with errors of any kind.
        raise InputError(f"transformers cannot load {path} ({_cause(error)}); correct it, or copy it again") from error


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its table of missing and unused tensors would come before the one line that says the same."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__
