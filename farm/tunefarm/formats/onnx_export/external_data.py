"""Copies the weights that lie outside a model's file into one data file, without holding them in memory."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import TensorProto

from tunefarm.core.errors import InputError
from tunefarm.formats.onnx.graphs import all_graphs
from tunefarm.formats.onnx_export import DATA

_PAGE_BYTES, _CHUNK_BYTES = 4096, 16 << 20


def external_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    for graph in all_graphs(model.graph):
        attributes = [one for node in graph.node for one in node.attribute]
        sparse = [*graph.sparse_initializer, *(one.sparse_tensor for one in attributes)]
        tensors = [*graph.initializer, *(tensor for one in attributes for tensor in (one.t, *one.tensors))]
        tensors += [part for one in sparse for part in (one.values, one.indices)]
        yield from (one for one in tensors if one.data_location == TensorProto.EXTERNAL)


def copy_data(model: onnx.ModelProto, source: Path, destination: Path) -> None:
    """Copies external weights from one folder's files to `DATA` in another, to which the model then points."""
    copied: dict[tuple[str, int, int], tuple[int, int]] = {}
    with (destination / DATA).open("wb") as data:
        for tensor in external_tensors(model):
            place = _place_of(tensor)
            if place not in copied:
                copied[place] = _copy(source, *place, data)
            _point_to(tensor, *copied[place])


def append_data(tensor: TensorProto, content: bytes, folder: Path) -> None:
    with (folder / DATA).open("ab") as data:
        _point_to(tensor, _aligned(data, len(content)), len(content))
        data.write(content)


def _place_of(tensor: TensorProto) -> tuple[str, int, int]:
    """Its file, its offset and its length, which is -1 if it reaches the file's end."""
    entries = {one.key: one.value for one in tensor.external_data}
    location, offset, length = entries.get("location", ""), entries.get("offset", "0"), entries.get("length", "")
    inside = location and not Path(location).is_absolute() and ".." not in Path(location).parts
    if not (inside and offset.isdecimal() and (length or "0").isdecimal()):
        raise InputError(f"the weight {tensor.name!r} does not lie in a file beside the model; export the model again")
    return location, int(offset), int(length or -1)


def _copy(folder: Path, location: str, offset: int, length: int, data: BinaryIO) -> tuple[int, int]:
    try:
        file = (folder / location).open("rb")
    except OSError as error:
        raise InputError(f"cannot read {folder / location} ({error.strerror}); put it beside the model") from None
    with file:
        rest = os.fstat(file.fileno()).st_size - offset
        if not 0 <= (length := rest if length < 0 else length) <= rest:
            raise InputError(f"{folder / location} is cut off; copy it again")
        start = _aligned(data, length)
        file.seek(offset)
        for done in range(0, length, _CHUNK_BYTES):
            data.write(file.read(min(_CHUNK_BYTES, length - done)))
    return start, length


def _aligned(data: BinaryIO, length: int) -> int:
    """ONNX Runtime maps a large tensor into memory, if it starts on a page."""
    data.write(bytes(-data.tell() % (_PAGE_BYTES if length >= _PAGE_BYTES else 64)))
    return data.tell()


def _point_to(tensor: TensorProto, offset: int, length: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", DATA), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
