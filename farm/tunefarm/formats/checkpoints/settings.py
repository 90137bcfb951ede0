"""Reads how a checkpoint was quantized, and refuses by name any scheme whose layout is not known."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunefarm.core.custom.fields import as_kind
from tunefarm.core.errors import InputError
from tunefarm.formats.text import parse_json, read_text

_MAX_BYTES = 64 << 20
_SIDE_FILES = ("quantize_config.json", "quant_config.json")
_FORMATS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm", "gemv")}
"""Each method's first is its default."""
_BITS = {"gptq": (4, 8), "awq": (4,)}
_SPELLINGS = {
    "quant_method": ("quant_method", "method"),
    "bits": ("bits", "w_bit", "wbits"),
    "group_size": ("group_size", "q_group_size"),
    "format": ("checkpoint_format", "format", "version"),
}
_SWITCHES = ("desc_act", "static_groups", "sym", "is_marlin_format")
_INSTEAD = "use a GPTQ (4 or 8 bits) or AWQ (4 bits) checkpoint, or tunefarm.quantize on the float model"


@dataclass(frozen=True, kw_only=True)
class Scheme:
    format: str
    bits: int
    group: int | None
    """None stands for one group of the whole sum."""
    act_order: bool
    symmetric: bool
    mixed: bool
    """Whether layers may have their own bits and groups, which their tensors' shapes then give."""
    borrows: bool
    """Whether the `gptq` format's ones were taken from whole words of zeros, as GPTQModel does, or from each field."""


def unsupported(path: Path, scheme: str) -> InputError:
    return InputError(f"{path} holds {scheme}, which tunefarm does not read; {_INSTEAD}")


def read_object(path: Path) -> dict[str, Any]:
    return _object(path, "it", parse_json(path, read_text(path, _MAX_BYTES)))


def read_scheme(folder: Path) -> Scheme:
    given = _settings(folder)
    method = given["quant_method"]
    if method not in tuple(_FORMATS):
        raise unsupported(folder, f"{method!r} weights")
    layout, bits, group = given.get("format", _FORMATS[method][0]), given.get("bits"), given.get("group_size")
    if layout not in _FORMATS[method]:
        raise unsupported(folder, f"{method.upper()} weights in the {layout!r} format")
    if type(bits) is not int or type(group) is not int or not (group == -1 or 0 < group < 1 << 31):
        raise InputError(f"{folder} has bits {bits!r} and group_size {group!r}; give whole numbers, such as 4 and 128")
    if bits not in _BITS[method]:
        raise unsupported(folder, f"{bits}-bit {method.upper()} weights")
    if (words := given.get("pack_dtype", "int32")) != "int32":
        raise unsupported(folder, f"weights that are packed in {words!r}")
    if extra := next((name for name in ("rotation", "adapter") if given.get(name)), None):
        raise unsupported(folder, f"weights that need their {extra}")
    meta = given.get("meta")
    return Scheme(
        format=layout,
        bits=bits,
        group=None if group == -1 else group,
        act_order=given.get("desc_act") == 1 and not given.get("static_groups"),
        symmetric=given.get("sym") == 1,
        mixed=bool(given.get("dynamic")),
        borrows=isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer")).lower(),
    )


def _settings(folder: Path) -> dict[str, Any]:
    """Those of all the folder's files, which must agree on the layout."""
    config = read_object(folder / "config.json") if (folder / "config.json").exists() else {}
    found = {name: read_object(folder / name) for name in _SIDE_FILES if (folder / name).exists()}
    if inner := config.get("quantization_config") or config.get("compression_config"):
        found["config.json"] = _object(folder / "config.json", "its quantization_config", inner)
    if config.get("quantization"):
        raise unsupported(folder, "MLX weights")
    if not found:
        raise InputError(
            f"{folder} has no quantization_config in a config.json, and no {' or '.join(_SIDE_FILES)}; "
            "if its weights are floats, load them with transformers and call tunefarm.quantize"
        )
    merged: dict[str, Any] = {}
    for name, given in found.items():
        own = _in_one_spelling(given)
        if key := next((key for key in _SPELLINGS if key in own and key in merged and merged[key] != own[key]), None):
            raise InputError(
                f"{folder / name} has {key} {own[key]!r}, but {next(iter(found))} has {merged[key]!r}; "
                "correct the one that is wrong"
            )
        merged |= own
    return {"quant_method": _implied_method(merged)} | merged


def _in_one_spelling(given: dict[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in given.items() if value is not None}
    for key, spellings in _SPELLINGS.items():
        if (value := next((own[one] for one in spellings if one in own), None)) is not None:
            own[key] = value.strip().lower() if isinstance(value, str) else value
    own |= {key: as_kind(own[key], int) for key in ("bits", "group_size") if key in own}
    own |= {key: as_kind(own[key], bool, int) for key in _SWITCHES if key in own}
    if own.get("is_marlin_format"):
        own["format"] = "marlin"
    if own.get("backend") == "llm-awq":
        own["format"] = "llm-awq"
    return own


def _implied_method(given: dict[str, Any]) -> str:
    """Older files do not name their method."""
    if given.get("load_in_4bit") or given.get("load_in_8bit"):
        return "bitsandbytes"
    return "awq" if "w_bit" in given or "zero_point" in given else "gptq"


def _object(path: Path, what: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{path}: {what} is not a JSON object; copy the file again")
    return value
