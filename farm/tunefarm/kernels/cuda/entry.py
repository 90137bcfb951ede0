"""What surrounds every CUDA kernel's own code: its heading, its signatures, and the launchers that nvcc builds."""

from collections.abc import Iterable, Mapping, Sequence

from tunefarm.core.dispatch import Grid, RangeVariant
from tunefarm.core.errors import InputError
from tunefarm.core.gpus import OLDEST_SM, Limits, limits_of
from tunefarm.core.index import Index
from tunefarm.core.schedule import Config, Entrypoint, Launch
from tunefarm.core.target import Target
from tunefarm.core.workload import Workload
from tunefarm.kernels.cuda.access import conversions
from tunefarm.kernels.cuda.text import MINIMUM, PACK_HALVES, READ_FOUR, STORE_WHOLE, VECTOR
from tunefarm.kernels.cuda.unaligned import UNALIGNED
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, argument_words, function, heading, pointer_type

_SHARED_BYTES_WITHOUT_OPT_IN = 48 << 10


def checked_limits(workload: Workload, target: Target) -> Limits:
    limits = limits_of(target)
    if workload.threads != 1:
        raise InputError("--threads is for CPUs; leave it out, or pass --target cpu")
    if target.properties["sm"] < OLDEST_SM:
        raise InputError(f"{target.name} is older than sm_{OLDEST_SM}; use a V100 or a newer GPU")
    return limits


def symbol_of(workload: Workload) -> str:
    return f"tunefarm_{workload.digest[:12]}_gpu"


def kernel_parameters(workload: Workload) -> list[str]:
    return [*(pointer_type(one) + one.name for one in workload.arguments), *size_arguments(workload)]


def size_arguments(workload: Workload) -> list[str]:
    return [f"Index {size}" for size in workload.size_parameters]


def variant_of(
    workload: Workload,
    steps: Sequence[Launch],
    grids: Sequence[Index],
    tiles: Mapping[str, tuple[int, ...]],
    workspace_bytes: Index = 0,
) -> RangeVariant | None:
    """`grids` has each step's blocks, and `tiles` has `RangeVariant.tiles` by each size's name."""
    own = tuple(Grid(step.symbol, str(blocks)) for step, blocks in zip(steps, grids, strict=True))
    by_size = tuple(tiles.get(size.name, (1,)) for size in workload.ranges)
    return RangeVariant(str(workspace_bytes), by_size, own) if workload.ranges else None


def kernel(launch: Launch, parameters: Iterable[str], body: Lines, min_blocks: int = 0) -> Lines:
    """ptxas keeps to the registers that let an SM hold `min_blocks`, and delays no load to save more of them."""
    limits = f"{launch.block[0]}, {min_blocks}" if min_blocks else launch.block[0]
    signature = f'extern "C" __global__ void __launch_bounds__({limits})\n{launch.symbol}'
    return function("", f"{signature}({', '.join(parameters)})", body)


def assemble(
    workload: Workload,
    config: Config,
    entrypoint: Entrypoint,
    helpers: Lines,
    kernels: Lines,
    variant: RangeVariant | None,
    notes: Iterable[str] = (),
    packer: Sequence[str] = (),
) -> Source:
    # The margin is for positions past an edge, which are computed and not used.
    counts = [*(one.size_bytes // one.item_bytes for one in workload.arguments), entrypoint.workspace_bytes // 4]
    counts += [entrypoint.packing.packed_bytes // 4] if entrypoint.packing else []
    wide = max(*counts, workload.extents[-1]) >= 2**30
    # nvcc warns of a function that is never called.
    on_demand = {"read_four(": READ_FOUR, "minimum(": MINIMUM, "pack_halves(": PACK_HALVES, "shifted<": UNALIGNED}
    on_demand |= {"store_whole(": STORE_WHOLE}
    on_demand |= {f"{name}(": own for name, own in conversions(one.dtype for one in workload.arguments).items()}
    body = "\n".join([*helpers, *kernels])
    lines = [
        "namespace {",
        "",
        f"typedef {'long long' if wide else 'int'} Index;",
        "",
        *VECTOR,
        *(line for call, own in on_demand.items() if call in body for line in own),
        *helpers,
        "}",
        "",
        *kernels,
    ]
    if variant:
        return Source("\n".join(lines), entrypoint, variant=variant, packer="\n".join(packer))
    first = heading(workload, [*notes, build_note(entrypoint)], config)
    return Source("\n".join([*first, *lines, *packer, *launchers(workload, entrypoint)]), entrypoint)


def build_note(entrypoint: Entrypoint) -> str:
    return f"Build with nvcc or NVRTC: -arch=sm_{entrypoint.sm}"


def launchers(workload: Workload, entrypoint: Entrypoint) -> Lines:
    names = list(map(argument_words, workload.arguments))
    return for_nvcc(entrypoint, _launcher(entrypoint.symbol, names, entrypoint.steps, entrypoint.workspace_bytes))


def for_nvcc(entrypoint: Entrypoint, functions: Lines) -> Lines:
    """The host's functions, with the one that packs the constant."""
    if (packing := entrypoint.packing) and packing.launch:
        functions = [*functions, *_launcher(packing.symbol, ["the constant", "its copy"], [packing.launch], 0)]
    return ["#ifndef __CUDACC_RTC__", *functions[:-1], "#endif", ""]


def declared_parameters(arguments: int, sizes: int = 0) -> Lines:
    places = [f"(void *)&arguments[{place}]" for place in range(arguments)]
    places += [f"(void *)&sizes[{place}]" for place in range(sizes)]
    return [f"void *parameters[] = {{{', '.join([*places, '&workspace'])}}};", "cudaError_t error = cudaSuccess;"]


def launching(step: Launch, blocks: object, may_be_empty: bool = False) -> Lines:
    entry, lines = f"(const void *){step.symbol}", []
    if step.shared_bytes > _SHARED_BYTES_WITHOUT_OPT_IN:
        attribute = "cudaFuncAttributeMaxDynamicSharedMemorySize"
        lines.append(f"if (!error) error = cudaFuncSetAttribute({entry}, {attribute}, {step.shared_bytes});")
    sizes = f"dim3({blocks}), dim3({step.block[0]}), parameters, {step.shared_bytes}"
    needed = f" && {blocks} > 0" if may_be_empty else ""
    return [*lines, f"if (!error{needed}) error = cudaLaunchKernel({entry}, {sizes}, stream);"]


def _launcher(symbol: str, names: Sequence[str], steps: Iterable[Launch], workspace_bytes: int) -> Lines:
    body = [*declared_parameters(len(names)), *(line for step in steps for line in launching(step, step.grid[0]))]
    comment = f"Arguments: {', '.join(names)}. Workspace: {workspace_bytes} bytes. A graph can capture it."
    signature = f'extern "C" int {symbol}(void *const *arguments, void *workspace, cudaStream_t stream)'
    return function(comment, signature, [*body, "return error;"])
