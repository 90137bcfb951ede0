"""Reads the PTX that NVRTC emits into entries and instructions."""

import re
from dataclasses import dataclass, field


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
    shared_names: list
    instructions: list = field(default_factory=list)
    labels: dict = field(default_factory=dict)


def target_sm(ptx):
    return int(re.search(r"\.target sm_(\d+)", ptx)[1])


def parse(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    head, *bodies = re.split(r"\.visible \.entry ", ptx)
    shared_names = re.findall(r"\.extern \.shared \.align \d+ \.b8 (\w+)\[\];", head)
    if unknown := re.search(r"\.(func|global|const|local)\b|(?<!extern )\.shared", head):
        raise UnsupportedError(f"the declaration {unknown[0]}")
    return dict(_entry(text, shared_names) for text in bodies)


def _entry(text, shared_names):
    name, parameters, directives, body = re.match(r"(\w+)\((.*?)\)(.*?)\{(.*)\}", text, re.S).groups()
    names = re.findall(r"\.param \.u64 (?:\.ptr )?(?:\.align \d+ )?(\w+)", parameters)
    if len(names) != parameters.count(".param"):
        raise UnsupportedError(f"the parameters {parameters}")
    bound = re.search(r"\.maxntid (\d+)", directives)
    entry = Entry(names, int(bound[1]) if bound else 1024, shared_names)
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


def _operand(text):
    if text.startswith("{"):
        return tuple(_operand(part.strip()) for part in text[1:-1].split(","))
    if text.startswith("["):
        base, _, offset = text[1:-1].partition("+")
        return Address(base.strip(), int(offset or "0", 0))
    if re.fullmatch("0[fF][0-9A-Fa-f]{8}", text):
        return int(text[2:], 16)  # Registers hold bits, so a float is its bits.
    return int(text.rstrip("U"), 0) if re.match(r"-?\d", text) else text
