"""A model bundle as a folder."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from tunefarm.core.errors import InputError
from tunefarm.formats.text import read_text, strict_json
from tunefarm.model.bundle import MODEL_FILES, TEXT_FILES, ModelBundle
from tunefarm.model.specs import read_outputs

_MAX_SPEC_BYTES = 4 << 20
_MAX_MODEL_BYTES = 48 << 20


def read_bundle(folder: Path, output_spec: Path | None = None) -> ModelBundle:
    """Reads a bundle's folder. `output_spec` is used in place of the folder's own."""
    try:
        names = {path.name for path in folder.iterdir()}
        files = {name: _read_model(folder / name) for name in MODEL_FILES if name in names}
    except OSError as error:
        cause = f"cannot read {error.filename} ({error.strerror})"
        raise InputError(f"{cause}; name a folder that `tunefarm model export` wrote") from None
    files |= {name: _read_spec(folder / name).encode() for name in TEXT_FILES if name in names}
    bundle = ModelBundle.from_files(files, f"{folder}/")
    if output_spec is None:
        return bundle
    return replace(bundle, outputs=tuple(read_outputs(_read_spec(output_spec), str(output_spec))))


def write_bundle(bundle: ModelBundle, folder: Path) -> None:
    """Writes a bundle's folder, whole or not at all. A folder that holds anything is refused."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is not empty; name a new folder")
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder if folder.exists() else folder.parent, prefix=".") as scratch:
            (draft := Path(scratch, "bundle")).mkdir()
            for name, content in bundle.to_files().items():
                (draft / name).write_bytes(content)
            for source in list(draft.iterdir()) if folder.exists() else [draft]:
                shutil.move(source, folder)
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}); name another folder") from None


def _read_spec(path: Path) -> str:
    return strict_json(read_text(path, _MAX_SPEC_BYTES))


def _read_model(path: Path) -> bytes:
    if path.stat().st_size > _MAX_MODEL_BYTES:
        raise InputError(f"{path} is larger than {_MAX_MODEL_BYTES >> 20} MiB; train a smaller model")
    return path.read_bytes()
