"""`quantize` and `load_quantized`. They import PyTorch only when called, so `tunefarm.__all__` loads without it."""

import importlib.metadata
import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tunefarm.core.dtypes import INTEGER_WEIGHTS, storage_dtype, type_name
from tunefarm.core.errors import InputError
from tunefarm.core.operators.contraction.quantization import GROUP_MULTIPLE
from tunefarm.core.operators.contraction.workload import USUAL_GROUP
from tunefarm.core.sizes import positive_int
from tunefarm.formats.checkpoints.folder import Checkpoint

if TYPE_CHECKING:
    import torch

Model = TypeVar("Model", bound="torch.nn.Module")
_OLDEST_TRANSFORMERS = 5


def quantize(
    model: Model,
    weights: object = "int4",
    group: int = USUAL_GROUP,
    *,
    skip: str | Iterable[str] = (),
    output_layer: bool = False,
) -> Model:
    """Rounds the weights of the model's linear layers to integers, in place, and returns it.

    A `group` of -1 is a whole column. `skip` names layers or their parents, with `*` for any text.
    The output layer keeps its floats unless `output_layer` is true.
    """
    if (name := type_name(weights)) not in INTEGER_WEIGHTS:
        raise InputError(f"weights cannot be {name!r}; use {' or '.join(INTEGER_WEIGHTS)}")
    steps = None if group == -1 else positive_int("the group", group)
    if steps and steps % GROUP_MULTIPLE:
        raise InputError(f"the group is {group}; give a multiple of {GROUP_MULTIPLE}, or -1 for a whole column")
    from tunefarm.pytorch.quantized.quantizing import quantize_layers

    quantize_layers(model, INTEGER_WEIGHTS[name], steps, [skip] if isinstance(skip, str) else list(skip), output_layer)
    return model


def load_quantized(folder: str | os.PathLike[str], *, dtype: object = None, device: Any = "cpu") -> Any:
    """Loads a GPTQ or AWQ checkpoint as a causal language model of transformers, ready for `generate`.

    `dtype` is that of the activations, and by default that of the checkpoint's scales.
    """
    if missing := [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]:
        raise InputError(f"loading a model needs tunefarm's checkpoints extra; run: pip install {' '.join(missing)}")
    if int((version := importlib.metadata.version("transformers")).partition(".")[0]) < _OLDEST_TRANSFORMERS:
        raise InputError(
            f"loading a model needs transformers {_OLDEST_TRANSFORMERS}, and this is {version}; "
            "upgrade it, or give the model's float weights to tunefarm.quantize"
        )
    wanted, checkpoint = None if dtype is None else storage_dtype(dtype), Checkpoint(Path(folder))
    from tunefarm.pytorch.quantized.loading import load_model

    return load_model(checkpoint, wanted, device)
