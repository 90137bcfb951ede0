"""A GPTQ or AWQ checkpoint's folder. A layer is quantized if it has a `qweight`, whatever the settings list."""

from pathlib import Path

from tunefarm.core.errors import InputError
from tunefarm.formats.checkpoints.layouts import PARTS, unpack_layer
from tunefarm.formats.checkpoints.settings import read_scheme, unsupported
from tunefarm.formats.checkpoints.tensors import Tensors, weight_files
from tunefarm.formats.integer_weights import QuantizedWeight


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        if folder.suffix.lower() == ".gguf" and not folder.is_dir():
            raise unsupported(folder, "GGUF weights")
        if not folder.is_dir():
            step = "name the folder that holds it" if folder.exists() else "check the path, or download the model first"
            raise InputError(f"{folder} is not a folder; {step}")
        files = weight_files(folder)
        self.folder, self._scheme, self.tensors = folder, read_scheme(folder), Tensors(files)
        names = self.tensors.files
        self.layers = [name.removesuffix(".qweight") for name in names if name.endswith(".qweight")]
        if not self.layers:
            raise InputError(f"{folder} has no qweight tensor, though its settings say it is quantized; copy it again")
        parts = {f"{layer}.{part}" for layer in self.layers for part in PARTS}
        self.others = [name for name in names if name not in parts]
        """The tensors that are not packed: embeddings, norms, biases, and the layers that were left as floats."""

    def layer(self, name: str) -> QuantizedWeight:
        parts = {one: self.tensors.read(f"{name}.{one}") for one in PARTS if f"{name}.{one}" in self.tensors.files}
        try:
            return unpack_layer(self._scheme, parts)
        except InputError as error:
            raise InputError(f"{self.folder}, layer {name!r}: {error}") from None
