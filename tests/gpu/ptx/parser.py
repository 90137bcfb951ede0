"""Reads the PTX that NVRTC emits into entries and instructions."""

import functools
import re
from dataclasses import dataclass, field

import numpy as np

_DECLARED = r"\.{} \.align \d+ \.b8 (\w+)\[(\d+)\];"


class UnsupportedError(Exception):
    """The interpreter does not know this, and will not guess."""


@dataclass(frozen=True)
class Address:
    base: str
    offset: int


@dataclass(frozen=True)
class Instruction:
    text: str
    opcode: str
    operands: tuple
    guard: str = ""
    negated: bool = False


@dataclass
class Entry:
    parameters: list
    most_threads: int
    symbols: dict
    """Addresses by name: within shared memory, or for a constant in the memory that its module keeps."""
    static_bytes: int
    constants: dict
    instructions: list = field(default_factory=list)
    labels: dict = field(default_factory=dict)


def target_sm(ptx):
    return int(re.search(r"\.target sm_(\d+)", ptx)[1])


def parse(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    head, *bodies = re.split(r"\.(?:visible|weak) \.entry ", ptx)
    constants = {name: np.zeros(int(size), "u1") for name, size in re.findall(_DECLARED.format("const"), head)}
    dynamic = re.findall(r"\.extern \.shared \.align \d+ \.b8 (\w+)\[\];", head)
    if unknown := re.search(
        r"\.(func|global|const|local)\b|(?<!extern )\.shared", re.sub(_DECLARED.format("const"), "", head)
    ):
        raise UnsupportedError(f"the declaration {unknown[0]}")
    return dict(_entry(text, dynamic, constants) for text in bodies)


def _entry(text, dynamic, constants):
    name, parameters, directives, body = re.match(r"(\w+)\((.*?)\)(.*?)\{(.*)\}", text, re.S).groups()
    names = re.findall(r"\.param \.[uf](?:32|64) (?:\.ptr )?(?:\.align \d+ )?(\w+)", parameters)
    if len(names) != parameters.count(".param"):
        raise UnsupportedError(f"the parameters {parameters}")
    symbols, static_bytes = {name: array.ctypes.data for name, array in constants.items()}, 0
    for symbol, size in re.findall(_DECLARED.format("shared"), body):
        symbols[symbol], static_bytes = static_bytes, static_bytes + -(-int(size) // 32) * 32
    bound, body = re.search(r"\.maxntid (\d+)", directives), re.sub(_DECLARED.format("shared"), "", body)
    symbols |= dict.fromkeys(dynamic, static_bytes)
    entry = Entry(names, int(bound[1]) if bound else 1024, symbols, static_bytes, constants)
    for statement in body.split(";"):
        statement = statement.lstrip("{} \t\n")
        while label := re.match(r"([$\w]+):(?!:)[{}\s]*", statement):
            entry.labels[label[1]], statement = len(entry.instructions), statement[label.end() :]
        if statement and not statement.startswith((".reg", ".pragma")):
            entry.instructions.append(_instruction(" ".join(statement.split())))
    return name, entry


def _instruction(text):
    negated, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+) )?(\S+) ?(.*)", text).groups()
    operands = tuple(map(_operand, re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest)))
    return Instruction(text, opcode, operands, guard or "", bool(negated))


@functools.lru_cache(1 << 16)
def _operand(text):
    if text.startswith("{"):
        return tuple(_operand(part.strip()) for part in text[1:-1].split(","))
    if text.startswith("["):
        base, _, offset = text[1:-1].partition("+")
        return Address(base.strip(), int(offset or "0", 0))
    if re.fullmatch("0[fF][0-9A-Fa-f]{8}", text):
        return int(text[2:], 16)  # Registers hold bits, so a float is its bits.
    return int(text.rstrip("U"), 0) if re.match(r"-?\d", text) else text
