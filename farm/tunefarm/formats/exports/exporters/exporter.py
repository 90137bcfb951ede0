"""What a backend needs in order to export its kernels, and the pieces that its example programs share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from tunefarm.core.custom.workload import CustomKernel
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.schedule import Entrypoint
from tunefarm.core.workload import Argument, Workload
from tunefarm.formats.exports.manifest import HEADER, Listing

_EXAMPLE_SIZE = 7
_CACHE_LINE = 64


class Exporter(ABC):
    binary_suffix: ClassVar[str]
    library_suffix: ClassVar[str]
    example_name: ClassVar[str]
    parameters: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The C types and names of those that its functions take after the workspace."""

    @abstractmethod
    def source_suffix(self, workload: Workload) -> str: ...

    @abstractmethod
    def linked_file(self, listing: Listing) -> str:
        """The file with which a user's program is built, to call this kernel."""

    @abstractmethod
    def library(self, path: Path, listings: Sequence[Listing]) -> bytes:
        """One target's kernels as one file, which will lie beside them."""

    @abstractmethod
    def assembly(self, text: str, workload: CustomKernel, entrypoint: Entrypoint) -> str | None:
        """A user's source as assembly, or None if it does not compile."""

    @abstractmethod
    def example(self, listing: Listing) -> str: ...


def exporter_of(entrypoint: Entrypoint) -> Exporter:
    exporter: Exporter = entrypoint.backend.part("exporter")()
    return exporter


def c_literal(scalar: Argument) -> str:
    """A float that C lacks is given by its bits."""
    if scalar.dtype.conversion:
        return hex(scalar.bits)
    if scalar.dtype.is_float:
        return str(scalar.value).replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')
    return str(scalar.value) if abs(scalar.value or 0) < 2**63 else f"({scalar.dtype.header_type}){scalar.bits}u"


def c_arguments(workload: Workload) -> list[Argument]:
    """The arguments under their names in C. A user's own might be keywords or macros, so they get a prefix."""
    return [replace(one, name=f"arg_{one.name}") if workload.custom else one for one in workload.arguments]


def in_comment(workload: Workload) -> str:
    return str(workload).replace("*/", "* /").replace("/*", "/ *")


class Example:
    """A program that runs one kernel on arrays of ones, and for a range at one set of sizes."""

    def __init__(self, listing: Listing) -> None:
        self._symbol = listing.entrypoint.symbol
        sizes = [min(size.high, max(size.low, _EXAMPLE_SIZE)) for size in listing.workload.ranges]
        self._workload = listing.workload.at(sizes) if sizes else listing.workload
        self._sizes = dispatch.dense(sizes) if (dispatch := listing.entrypoint.dispatch) else []
        self.arrays = [one for one in c_arguments(self._workload) if one.value is None]
        self.alignment = max((_CACHE_LINE, *listing.entrypoint.alignments))
        names = ["workspace", "packed"] if listing.entrypoint.packing else ["workspace"]
        self.scratch = {name: f"{self._symbol.upper()}_{name.upper()}_BYTES + 64" for name in names}
        """Each buffer that is no argument, with its size."""
        self.buffers = [*(one.name for one in self.arrays), *names]

    def opening(self, command: str, note: str = "") -> str:
        return f"""\
/* Runs {in_comment(self._workload)} on arrays of ones. In this folder:
 *
 *   {command} -o example && ./example
{note} */
#include <stdio.h>
#include <stdlib.h>

#include "{HEADER}"
"""

    def fill(self) -> str:
        return "".join(
            f"    for (size_t i = {first}; i < {end}; i++) {target}[i] = {value};\n"
            for one in self.arrays
            if one.role != "out"
            for target, first, end, value in self._ones(one)
        )

    def _ones(self, array: Argument) -> list[tuple[str, int, int, str]]:
        """Where to fill which value. Integer weights get scales of 1, zeros of 0 and values of 1."""
        if not (array.holds and isinstance(self._workload, Contraction) and (integers := self._workload.quantization)):
            return [(array.name, 0, math.prod(array.shape), c_literal(replace(array, value=1)))]
        scales, name = replace(integers.parts[1], value=1), array.name
        return [
            (f"(({scales.dtype.header_type} *){name})", 0, math.prod(scales.shape), c_literal(scales)),
            (name, integers.zeros_offset, integers.values_offset, "0"),
            (name, integers.values_offset, integers.size_bytes, "0x11" if integers.bits == 4 else "1"),
        ]

    def show(self) -> str:
        out = next(one for one in reversed(self.arrays) if one.role != "in")
        shown, cast = (f"0x%04x ({out.dtype})", "") if out.dtype.conversion else ("%g", "(double)")
        return f'printf("{out.name.removeprefix("arg_")}[0] = {shown}\\n", {cast}{out.name}[0]);'

    def passed(self) -> str:
        return ", ".join(
            [
                *(one.name if one.pack_order is None else "packed" for one in self.arrays),
                *map(str, self._sizes),
                "workspace",
            ]
        )

    def pack(self, call: str) -> str:
        if (place := self._workload.constant_place) is None:
            return ""
        both = f"    void *const both[] = {{{self._workload.arguments[place].name}, packed}};\n"
        return f"{both}    {call.format(f'{self._symbol}_pack')}; /* Once for each constant. */\n"
