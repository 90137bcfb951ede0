"""Tensor specs, as LLVM's MLGO writes them, which name a model's inputs and outputs."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tunefarm.core.errors import InputError

Entry = TypeVar("Entry")

OUTPUTS = ("speed", "failure")
"""These follow the order of the model's columns. The first is the decision, and a model may lack the second."""
OWN_COLUMNS = ("analytic_score", "model_used", "calls_per_s")
"""A training log adds these columns, so no spec may use their names."""
FORMATS = {
    "float": "f",
    "double": "d",
    **{f"int{8 << size}_t": code for size, code in enumerate("bhiq")},
    **{f"uint{8 << size}_t": code for size, code in enumerate("BHIQ")},
}
"""This maps each tensor type to its code in `struct`."""


@dataclass(frozen=True)
class Tensor:
    """The spec of a tensor that holds one number."""

    name: str
    type: str = "float"

    def to_json(self) -> dict[str, object]:
        return {"name": self.name, "port": 0, "type": self.type, "shape": [1]}


@dataclass(frozen=True)
class Output:
    logging_name: str
    tensor: Tensor


def default_outputs(count: int = len(OUTPUTS)) -> list[Output]:
    return [Output(name, Tensor(name)) for name in OUTPUTS[:count]]


def write_inputs(inputs: Sequence[Tensor]) -> str:
    return _write([tensor.to_json() for tensor in inputs])


def write_outputs(outputs: Sequence[Output]) -> str:
    return _write([{"logging_name": one.logging_name, "tensor_spec": one.tensor.to_json()} for one in outputs])


def read_inputs(text: str, file: str) -> list[Tensor]:
    return _read(text, file, "name", lambda entry, _: _tensor(entry))


def read_outputs(text: str, file: str) -> list[Output]:
    return _read(text, file, "logging_name", _output)


def read_json(text: str, file: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON ({error}); fix it, or export the model again") from None


def bad_entry(file: str, number: int, name: object, cause: str) -> InputError:
    named = f" ({name[:80]!r})" if isinstance(name, str) else ""
    return InputError(f"{file}, entry {number + 1}{named}: {cause}")


def _write(entries: Sequence[object]) -> str:
    return "[\n" + ",\n".join(f"  {json.dumps(entry)}" for entry in entries) + "\n]\n"


def _read(text: str, file: str, naming: str, read: Callable[[dict[str, Any], int], Entry]) -> list[Entry]:
    entries, found, names = read_json(text, file), [], set()
    if not (isinstance(entries, list) and entries):
        raise InputError(f"{file} is not an array of one or more entries; `tunefarm model export` writes an example")
    for number, entry in enumerate(entries):
        name = entry.get(naming) if isinstance(entry, dict) else None
        try:
            if not (isinstance(name, str) and name):
                raise InputError(f"it has no {naming}; each entry is an object with one")
            if name in names or name in OWN_COLUMNS:
                raise InputError(f"that {naming} is taken; choose another")
            found.append(read(entry, number))
        except InputError as error:
            raise bad_entry(file, number, name, str(error)) from None
        names.add(name)
    return found


def _tensor(spec: dict[str, Any]) -> Tensor:
    if missing := [field for field in ("name", "port", "type", "shape") if field not in spec]:
        raise InputError(f"it has no {missing[0]}; a tensor spec needs name, port, type and shape")
    kind = str(spec["type"])[:40]
    if f"{kind}_t" in FORMATS:  # Older files write int64.
        kind += "_t"
    if kind not in FORMATS:
        raise InputError(f"unknown type {kind!r}; use one of {', '.join(FORMATS)}")
    for field, wanted in (("port", 0), ("shape", [1])):
        if repr(spec[field]) != repr(wanted):
            raise InputError(f"its {field} is {json.dumps(spec[field])[:40]}; every tensor here has {field} {wanted}")
    return Tensor(spec["name"], kind)


def _output(entry: dict[str, Any], number: int) -> Output:
    if not isinstance(entry.get("tensor_spec"), dict):
        raise InputError("it has no tensor_spec; give an object with name, port, type and shape")
    tensor = _tensor(entry["tensor_spec"])
    if tensor.name not in OUTPUTS:
        raise InputError(f"a model has no output {str(tensor.name)[:80]!r}; use {' or '.join(OUTPUTS)}")
    if number == 0 and tensor.name != OUTPUTS[0]:
        raise InputError(f"the first entry is the decision, which is the output {OUTPUTS[0]}; put that first")
    if tensor.type not in ("float", "double"):
        raise InputError(f"{tensor.name} is no whole number, so it cannot be {tensor.type}; use float or double")
    return Output(entry["logging_name"], tensor)
