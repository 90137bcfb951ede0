"""Finds a folder's safetensors files, and reads their tensors one at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunefarm.core.dtypes import BFLOAT16
from tunefarm.core.errors import InputError
from tunefarm.core.workload import Array
from tunefarm.formats.checkpoints.settings import read_object, unsupported

_PICKLED = (".bin", ".pt", ".pth", ".ckpt")


class Tensors:
    def __init__(self, files: list[Path]) -> None:
        self.files: dict[str, Path] = {}
        """Where each tensor lies."""
        for path in files:
            with _opened(path) as file:
                names = file.keys()
            if twice := next((name for name in names if name in self.files), None):
                raise InputError(f"{twice!r} is in both {self.files[twice]} and {path.name}; copy the folder again")
            self.files |= dict.fromkeys(names, path)

    def read(self, name: str) -> Array:
        BFLOAT16.numpy  # noqa: B018  safetensors asks numpy for it by name.
        with _opened(path := self.files[name]) as file:
            if (kind := file.get_slice(name).get_dtype()).startswith(("F8", "F6", "F4")):
                raise unsupported(path, f"{name!r} as {kind}")
            values: Array = file.get_tensor(name)
        return values


def weight_files(folder: Path) -> list[Path]:
    """Quantizers name their files freely, so any one index or file will do. transformers' own names come first."""
    indexes, files = (sorted(folder.glob(f"[!.]*.safetensors{end}")) for end in (".index.json", ""))
    usual = [one for one in (*files, *indexes) if one.name in ("model.safetensors", "model.safetensors.index.json")]
    if not (indexes or files):
        raise _no_safetensors(folder)
    first, *others = usual[:1] or indexes or files
    if others:
        raise InputError(
            f"{folder} has {first.name} and {others[0].name}, and no one index for them; "
            "keep one checkpoint, with its index if it has shards"
        )
    return _shards(first) if first in indexes else [first]


def _no_safetensors(folder: Path) -> InputError:
    if any(folder.glob("*.gguf")):
        return unsupported(folder, "GGUF weights")
    if pickled := next((one for end in _PICKLED for one in sorted(folder.glob(f"*{end}"))), None):
        return InputError(f"{pickled} is pickled, and reading it could run code; get the checkpoint as safetensors")
    return InputError(f"{folder} has no .safetensors file; name the folder that holds the weights")


def _shards(index: Path) -> list[Path]:
    places = read_object(index).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and name.isprintable() and "/" not in name for name in names):
        raise InputError(f"{index} has no weight_map that names files in its folder; copy it again")
    return [index.parent / name for name in sorted(set(names))]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import safetensors
    except ImportError:
        raise InputError(
            "reading a checkpoint needs tunefarm's checkpoints extra; run: pip install safetensors"
        ) from None
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path} is missing or cannot be read; copy the whole checkpoint again") from None
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is not a whole safetensors file ({error}); copy it again, with git lfs pull if it was cloned"
        ) from None
