"""GPU targets, and the ones that can be compiled for with no such device in the fleet."""

from dataclasses import asdict, dataclass, fields

from tunefarm.core.backends import CUDA
from tunefarm.core.dtypes import DType
from tunefarm.core.errors import InputError
from tunefarm.core.target import Target

OLDEST_SM = 70


@dataclass(frozen=True)
class Limits:
    shared_bytes_per_sm: int
    shared_bytes_per_block: int
    """The most that a kernel can opt in to."""
    threads_per_sm: int
    blocks_per_sm: int


# From arch_traits.h in NVIDIA's CCCL. A live device reports its own.
_LIMITS = {
    70: Limits(96 << 10, 96 << 10, 2048, 32),
    75: Limits(64 << 10, 64 << 10, 1024, 16),
    80: Limits(164 << 10, 163 << 10, 2048, 32),
    86: Limits(100 << 10, 99 << 10, 1536, 16),
    89: Limits(100 << 10, 99 << 10, 1536, 24),
    90: Limits(228 << 10, 227 << 10, 2048, 32),
}
_MODELS = {
    "v100": ("Tesla V100-SXM2-16GB", 70, 80),
    "t4": ("Tesla T4", 75, 40),
    "rtx2080ti": ("NVIDIA GeForce RTX 2080 Ti", 75, 68),
    **{f"sm_{sm}": ("generic", sm, sms) for sm, sms in ((70, 80), (75, 68), (80, 108), (86, 84), (89, 58), (90, 132))},
}


# From NVIDIA's data sheets: GFLOP/s in float32 and on tensor cores with float32 sums, and GB/s. By sm and SM count.
_PUBLISHED = {
    (70, 80): (15_700, 125_000, 900),
    (75, 40): (8_100, 65_000, 320),
    (75, 68): (13_400, 53_800, 616),
    (80, 108): (19_500, 312_000, 1555),
    (90, 132): (67_000, 989_000, 3350),
}


def published_limits(target: Target, dtype: DType) -> tuple[float, float] | None:
    """GFLOP/s and GB/s of the usual card with this target's chip."""
    rates = _PUBLISHED.get((target.properties.get("sm", 0), target.properties.get("sms", 0)))
    return (rates[dtype.tensor_cores], rates[2]) if rates else None


def gpu_target(name: str, sm: int, sms: int, limits: Limits | None = None) -> Target:
    return Target(CUDA.name, {"name": name, "sm": sm, "sms": sms, **asdict(limits or _LIMITS[sm])})


def catalogued(asked: str) -> Target | None:
    """A typical member of a device class, which also answers to its own full name."""
    targets = {name: gpu_target(*model) for name, model in _MODELS.items()}
    return {**targets, **{target.name: target for target in targets.values()}}.get(asked.lower())


def limits_of(target: Target) -> Limits:
    names = [field.name for field in fields(Limits)]
    for name in (*names, "sm", "sms"):
        if not (isinstance(value := target.properties.get(name), int) and value > 0):
            raise InputError(f"a GPU target needs {name}, as a number above 0")
    return Limits(*(target.properties[name] for name in names))


def cubin_runs(built_for: int, sm: int) -> bool:
    return built_for // 10 == sm // 10 and built_for <= sm
