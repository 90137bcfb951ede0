"""The instruction sets that kernels are written for."""

from dataclasses import dataclass

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.target import ISA_FEATURES, Target

FMA_LATENCY = 4
"""The cycles before a sum can take its next product."""


@dataclass(frozen=True)
class Isa:
    name: str
    machine: str
    lanes: int
    """How many float32 values the widest vector holds."""
    registers: int
    flags: tuple[str, ...]

    @property
    def requires(self) -> tuple[str, ...]:
        return ISA_FEATURES[self.name]

    @property
    def register(self) -> str:
        """Inline assembly's constraint for a vector register."""
        return "w" if self.machine == "aarch64" else "v"

    @property
    def zero_extend(self) -> str:
        """The assembly that makes 32-bit lanes of 16-bit ones, for which gcc would take four instructions."""
        return "uxtl %0.4s, %1.4h" if self.machine == "aarch64" else "vpmovzxwd %1, %0"

    @property
    def zero_extend_bytes(self) -> str:
        return "uxtl %0.8h, %1.8b; uxtl %0.4s, %0.4h" if self.machine == "aarch64" else "vpmovzxbd %1, %0"

    def narrowest(self, count: int) -> int:
        """Lanes in the narrowest vector that holds `count` values, or in the widest one."""
        return next(lanes for lanes in (4, 8, 16) if lanes >= min(count, self.lanes))


# -mtune is fixed because the generic tuning of some compilers splits unaligned loads or avoids FMA chains.
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq")
ISAS = {
    "avx512": Isa("avx512", "x86_64", 16, 32, (*_AVX512, "-mtune=skylake-avx512", "-mprefer-vector-width=512")),
    "avx2": Isa("avx2", "x86_64", 8, 16, (*_AVX2, "-mtune=haswell")),
    "neon": Isa("neon", "aarch64", 4, 32, ("-march=armv8-a",)),
}


def isa_requiring(features: tuple[str, ...]) -> Isa:
    for isa in ISAS.values():
        if isa.requires == features:
            return isa
    raise TunefarmError("this release does not know the kernels' instruction set")


def isa_of(target: Target) -> Isa:
    name = str(target.properties.get("isa"))
    if name not in ISAS:
        raise InputError(f"no kernels for the instruction set {name!r}; this tracker knows {', '.join(ISAS)}")
    return ISAS[name]
