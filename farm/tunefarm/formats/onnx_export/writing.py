"""Adds the model and its operators' library to an export's folder."""

import importlib.util
import tempfile
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import onnx

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.graph.nodes import NotTakenError, Site
from tunefarm.core.network import LeftOut, ModelExport, OnnxSource
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.workload import Workload
from tunefarm.formats.exports.writing import ExportedKernel
from tunefarm.formats.graphs.sites import anchor_of
from tunefarm.formats.onnx.nbits import joined_name, node_readers
from tunefarm.formats.onnx.reading import Reader
from tunefarm.formats.onnx_export import DATA, LIBRARY, MODEL
from tunefarm.formats.onnx_export.calls import Call, Planner
from tunefarm.formats.onnx_export.external_data import append_data, copy_data, external_tensors
from tunefarm.formats.onnx_export.library import Library
from tunefarm.formats.onnx_export.rewriting import Rewriter
from tunefarm.runtime.host import cpu_target

_SOURCE_KEY = "tunefarm.exported_from"
_MAX_EMBEDDED_BYTES = 900 << 20
"""A file holds at most 2 GB, and an export may for a time hold each quantized weight twice."""
_OLDEST_RUNTIME = (1, 17)


def write_model(
    folder: Path, source: OnnxSource, kernels: Mapping[Workload, ExportedKernel], compare: bool
) -> ModelExport | None:
    """The kernels are all for one target. If the model cannot be written, a warning says why, as the kernels are."""
    try:
        earlier = _earlier_source(folder, source.path)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as stage:
            report = _Writer(Reader(source), kernels, Path(stage)).write(compare)
            for name in (DATA, LIBRARY, MODEL):  # The model comes last, so that it never names what is not there yet.
                if Path(stage, name).exists():
                    Path(stage, name).replace(folder / name)
                elif earlier is not None:
                    (folder / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot export to {folder} ({error.strerror}); choose another folder") from None
    except TunefarmError as error:
        warnings.warn(f"the kernels are exported, but {MODEL} was not written: {error}", stacklevel=4)
        return None
    if earlier not in (None, _plain_name(source.path)):
        warnings.warn(
            f"{folder / MODEL} was the export of {earlier}, and is now that of {source.path.name}", stacklevel=4
        )
    return report


def _plain_name(path: Path) -> str:
    return ascii(path.name)[1:-1][:255]


def _earlier_source(folder: Path, source: Path) -> str | None:
    """The name of the model that was exported to the folder before. Any other file of that name is the user's."""
    if not (path := folder / MODEL).exists():
        return None
    with path.open("rb") as file:  # The mark is the file's last field, so the weights need not be read.
        file.seek(max(0, path.stat().st_size - 1024))
        _, marked, name = file.read().rpartition(_SOURCE_KEY.encode() + b"=")
    if not marked or path.samefile(source):
        raise InputError(f"{path} is not part of an export, and would be replaced; choose another folder")
    return name.decode(errors="replace")


class _Writer:
    def __init__(self, reader: Reader, kernels: Mapping[Workload, ExportedKernel], stage: Path) -> None:
        self._reader, self._stage, self._model = reader, stage, reader.model.proto
        self._planner, self._any = Planner(reader, kernels), next(iter(kernels.values()))
        self._points = [point for reading in self._planner.readings for point in reading.points]
        self._calls: list[Call] = []
        self._left: dict[Site, str] = {}
        for site in self._planner.sites():
            try:
                self._calls.append(self._planner.call(site))
            except NotTakenError as error:
                self._left[site] = str(error)

    def write(self, compare: bool) -> ModelExport:
        planner, stage = self._planner, self._stage
        joined = self._stage_weights()
        library = Library(
            self._calls, self._any.binary.entrypoint, planner.inputs, planner.axes, self._reader.sizes.choices
        )
        (stage / LIBRARY).write_bytes(library.build())
        rewriter = Rewriter(library, planner.axes, self._points)
        refused = self._refusals(library, rewriter) if compare else {}
        self._left |= {call.site: reason for call, reason in refused.items()}
        model = rewriter.rewrite(self._model, taken := [call for call in self._calls if call not in refused])
        if joined and (stage / DATA).exists():  # Of each quantized weight, only one form is still needed.
            (old := stage / "old").mkdir()
            (stage / DATA).rename(old / DATA)
            copy_data(model, old, stage)
        mark = onnx.ModelProto()
        mark.metadata_props.add(key="tunefarm", value=f"{_SOURCE_KEY}={_plain_name(self._reader.source.path)}")
        (stage / MODEL).write_bytes(model.SerializeToString() + mark.SerializeToString())
        left = Counter((anchor_of(site).label, reason) for site, reason in self._left.items())
        threads = self._reader.source.threads if taken and not self._any.binary.entrypoint.backend.accelerator else 0
        return ModelExport(
            self._any.schedule.target,
            len(taken),
            threads,
            [LeftOut(*kind, count) for kind, count in sorted(left.items())],
        )

    def _stage_weights(self) -> bool:
        """Gives the model the buffers that integer weights are packed from, and returns whether there were any."""
        model, path = self._model, self._reader.source.path
        quantized = {
            call.joined: integers
            for call in self._calls
            if isinstance(call.site.workload, Contraction) and (integers := call.site.workload.quantization)
        }
        has_data = any(True for _ in external_tensors(model))
        outside = has_data or model.ByteSize() > _MAX_EMBEDDED_BYTES
        nodes = node_readers(onnx.ModelProto(graph=model.graph), path) if quantized else []
        readers = {joined_name(node): read for node, read in nodes}
        if has_data:
            copy_data(model, path.parent, self._stage)
        for name, integers in quantized.items():
            weight = readers[name]()
            content = integers.join(weight.q, weight.scales.astype(integers.dtype.numpy), weight.zeros).tobytes()
            tensor = model.graph.initializer.add(name=name, data_type=onnx.TensorProto.UINT8, dims=[len(content)])
            if outside:
                append_data(tensor, content, self._stage)
            else:
                tensor.raw_data = content
        return bool(quantized)

    def _refusals(self, library: Library, rewriter: Rewriter) -> dict[Call, str]:
        if lack := _why_no_race(self._any.schedule.target):
            warnings.warn(f"the kernels were not timed against ONNX Runtime, since {lack}", stacklevel=6)
            return {call: name for call in self._calls if (name := _faster_library(call))}
        from tunefarm.formats.onnx_export.comparing import Comparison

        operators: dict[str, list[Call]] = {}
        for call, name in library.names.items():
            operators.setdefault(name, []).append(call)
        comparison = Comparison(self._model, rewriter, self._stage, self._reader.source.threads)
        return comparison.refusals(operators, self._points)


def _why_no_race(target: str) -> str:
    if target != cpu_target().name:
        return f"they are for {target}, and not for this host's CPU"
    if not importlib.util.find_spec("onnxruntime"):
        return "it is not installed; run: pip install onnxruntime"
    import onnxruntime

    is_old = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < _OLDEST_RUNTIME
    return "it is older than {}.{}; upgrade it".format(*_OLDEST_RUNTIME) if is_old else ""


def _faster_library(call: Call) -> str:
    """Where ONNX Runtime cannot be asked, the library that was timed beside the kernel stands in for it."""
    schedules = [case.kernel.schedule for case in call.cases]
    slower = all(
        one.library_latency_us and one.latency_us and one.library_latency_us < one.latency_us for one in schedules
    )
    return "the library that it was timed beside is faster" if slower else ""
