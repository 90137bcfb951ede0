"""Reads a kernel's machine code with nvdisasm, for sm_70 to sm_90: its main loop, and what waits for what."""

import re
import subprocess
import tempfile
from typing import NamedTuple

_LINE = r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?([A-Z]\w*)([^;]*);\s+/\* 0x\w+ \*/\s+/\* (0x\w+) \*/"
_NO_SCOREBOARD = 7
CYCLES_OF_AN_HMMA = {70: 0.5, 75: 2}
"""At the SM's peak rate of 512 multiply-adds a cycle."""


class Instruction(NamedTuple):
    opcode: str
    rest: str
    sets: int
    """The scoreboard that counts it until its result has arrived."""
    waits: int
    """A mask of the scoreboards that must be clear before it is issued."""
    label: str
    """The label that stands before it, if one does."""


def main_loop(nvdisasm, build, work=("HMMA",)):
    """The first loop that has such work, in the first kernel. Without one, the list is empty."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(build.binary.content)
        file.flush()
        text = subprocess.run([nvdisasm, "-c", "-hex", file.name], capture_output=True, text=True, check=True).stdout
    text = text.partition(f"\n.text.{build.binary.entrypoint.steps[0].symbol}:")[2].partition("\n.text.")[0]
    code, labels, pending = [], {}, ""
    for label, opcode, rest, high_word in re.findall(_LINE, text, re.M):
        if label:
            labels[label], pending = len(code), label
            continue
        # The control bits are those of Jia, Maggioni, Staiger and Scarpazza (2018).
        control = int(high_word, 16) >> 41
        code.append(Instruction(opcode, rest, control >> 5 & 7, control >> 11 & 63, pending))
        pending = ""
        start = labels.get(re.search(r"\.L_x_\d+", rest)[0]) if opcode == "BRA" else None
        if start is not None and count(code[start:], *work):
            return code[start:]
    return []


def scheduler_cycles(code, sm):
    """How long one warp's code holds its scheduler, or the busiest of that's pipes, on sm_70 and sm_75.

    A pipe has 16 lanes. float16 arithmetic is taken to share the tensor cores' pipe, which is the worse case.
    """
    tensor = 4 * CYCLES_OF_AN_HMMA[sm] * count(code, "HMMA") + 2 * count(code, "HADD2", "HMUL2", "HFMA2")
    floats = count(code, "FFMA", "FMUL", "FADD", "IMAD")
    integers = count(code, "LOP3", "PRMT", "SHF", "IADD3", "LEA", "ISETP", "SEL", "IMNMX", "MOV")
    return max(len(code), tensor, 2 * floats, 2 * integers)


def count(code, *opcodes):
    return sum(one.opcode in opcodes for one in code)


def usual_path(loop):
    """Without what a warp skips after a vote, which in attention is the rescaling."""
    opcodes = [one.opcode for one in loop]
    if "VOTE" not in opcodes:
        return loop
    branch = opcodes.index("BRA", opcodes.index("VOTE"))
    target = next(place for place, one in enumerate(loop) if one.label and f"({one.label})" in loop[branch].rest)
    return loop[: branch + 1] + loop[target:]


def shared_bytes(code):
    """What one warp moves through shared memory's crossbar, with no credit for lanes that read the same."""
    total = 0
    for one in code:
        modifiers = one.rest.split()[0].split(".") if one.rest.startswith(".") else []
        if one.opcode == "LDSM":
            total += 128 * (int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1)
        elif one.opcode in ("LDS", "STS", "SHFL"):
            total += 512 if "128" in modifiers else 256 if "64" in modifiers else 128
    return total


def work_after_barriers(loop):
    """For each barrier that shared loads follow, the code that is issued before anything waits for one of those."""
    found = []
    for place in (place for place, one in enumerate(loop) if one.opcode == "BAR"):
        pending, after = 0, [*loop[place + 1 :], *loop[: place + 1]]
        for issued, one in enumerate(after):
            if one.waits & pending or (pending and one.opcode == "DEPBAR"):
                found.append(after[:issued])
                break
            if one.opcode == "BAR":
                break
            if one.opcode in ("LDS", "LDSM") and one.sets != _NO_SCOREBOARD:
                pending |= 1 << one.sets
    return found
