"""Which model a tracker's searches use, if any."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tunefarm.core.errors import InputError
from tunefarm.core.keys import digest_bytes
from tunefarm.core.schedule import Config
from tunefarm.formats.model_folder import read_bundle
from tunefarm.kernels.backends import check_template, outdated
from tunefarm.model.bundle import ModelBundle
from tunefarm.model.specs import Output, Tensor
from tunefarm.model.training_log import TrainingLog

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackedModel:
    """A bundle on its way to workers, which know it again by its digest."""

    digest: str
    content: bytes = field(compare=False, repr=False)
    outputs: Sequence[Output] = field(compare=False)
    inputs: Sequence[Tensor] = field(compare=False, repr=False)

    @classmethod
    def of(cls, content: bytes) -> "PackedModel":
        bundle = ModelBundle.from_bytes(content)
        return cls(digest_bytes(content), content, bundle.outputs, bundle.inputs)


@dataclass(frozen=True)
class Guidance:
    """All that a search takes from the pool."""

    model: PackedModel | None
    hints: Sequence[Config]
    learns: bool
    band_hints: Sequence[Sequence[Config]] = ()
    """For a range, the hints for each of its bands of sizes."""


@dataclass(frozen=True)
class Policy:
    under_training: ModelBundle | None = None
    """The model under training replaces its template's promoted model."""
    inference: bool = True
    log: TrainingLog | None = None

    @classmethod
    def from_flags(cls, folder: Path | None, output_spec: Path | None, inference: bool, log: Path | None) -> "Policy":
        if output_spec and not folder:
            raise InputError("--output-spec-override is for --model-under-training; give both, or neither")
        if folder and not inference:
            raise InputError("--no-inference uses no model; leave out either it or --model-under-training")
        bundle = read_bundle(folder, output_spec) if folder else None
        if bundle:
            from tunefarm.model.shared import SharedModel

            check_template(bundle.template, bundle.template_version)
            SharedModel.from_bundle(bundle)
            if reason := outdated(bundle.template, bundle.template_version):
                _log.warning("%s: %s", folder, reason)
            else:
                _log.info("%s decides for the template %s, and for no other", folder, bundle.template)
        return cls(bundle, inference, TrainingLog(log) if log else None)
