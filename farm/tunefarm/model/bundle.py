"""A model with its specs: the files that are stored, sent and exported. Reading them needs no XGBoost."""

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tunefarm.core.errors import InputError
from tunefarm.model import specs

FORMAT = 1
ABOUT, INPUT_SPEC, OUTPUT_SPEC = TEXT_FILES = "bundle.json", "input_spec.json", "output_spec.json"
MODEL_FILES = "model.ubj", "model.json"


@dataclass(frozen=True)
class ModelBundle:
    template: str
    template_version: int
    model: bytes
    inputs: tuple[specs.Tensor, ...]
    outputs: tuple[specs.Output, ...]
    model_file: str = MODEL_FILES[0]

    def to_files(self) -> dict[str, bytes]:
        about = {"format": FORMAT, "family": self.template, "template_version": self.template_version}
        return {
            ABOUT: f"{json.dumps(about, indent=2)}\n".encode(),
            INPUT_SPEC: specs.write_inputs(self.inputs).encode(),
            OUTPUT_SPEC: specs.write_outputs(self.outputs).encode(),
            self.model_file: self.model,
        }

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], folder: str = "") -> Self:
        """Reads and checks a bundle's files. `folder` goes before a file's name in a message."""
        models = [name for name in MODEL_FILES if name in files]
        if missing := [name for name in TEXT_FILES if name not in files] or (() if models else MODEL_FILES):
            raise InputError(f"{folder}{missing[0]} is missing; name a folder that `tunefarm model export` wrote")
        if len(models) > 1:
            raise InputError(f"{folder or 'the bundle'} has both {' and '.join(models)}; remove the older one")
        texts = {name: (files[name].decode(errors="replace"), folder + name) for name in TEXT_FILES}
        about = specs.read_json(*texts[ABOUT])
        number, template, version = map(
            (about if isinstance(about, dict) else {}).get, ("format", "family", "template_version")
        )
        if isinstance(number, int) and number > FORMAT:
            raise InputError(f"{folder}{ABOUT} has format {number}, and this tunefarm reads up to {FORMAT}; upgrade it")
        named = isinstance(template, str) and 0 < len(template) <= 255 and template.isprintable()
        if not (number == FORMAT and named and isinstance(version, int) and 0 <= version < 2**31):
            example = '{"format": 1, "family": "cpu.contraction", "template_version": 1}'
            raise InputError(f"{folder}{ABOUT} does not say what the model is for; write it as {example}")
        inputs, outputs = specs.read_inputs(*texts[INPUT_SPEC]), specs.read_outputs(*texts[OUTPUT_SPEC])
        return cls(str(template), version, files[models[0]], tuple(inputs), tuple(outputs), models[0])

    def to_bytes(self) -> bytes:
        """Packs the bundle as a zip file. Equal bundles give equal bytes."""
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in self.to_files().items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return cls.from_files({name: archive.read(name) for name in archive.namelist()})
