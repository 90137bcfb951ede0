"""What every CPU kernel's source starts and ends with: its heading, and the function that shares out its tasks."""

import re
from collections.abc import Iterable, Mapping, Sequence

from tunefarm.core.dispatch import RangeVariant
from tunefarm.core.index import Index, Variable, bounds, largest
from tunefarm.core.schedule import Config, Entrypoint, Packing
from tunefarm.core.workload import Workload
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, argument_words, block, function, heading, pointer_type

MINIMUM = ["static inline long minimum(long x, long y) { return x < y ? x : y; }", ""]
RUN_TASKS = "static void run_tasks(void *const *arguments, char *scratch, long first, long last)"
RANGED_PARAMETERS = "void *const *arguments, void *workspace, const long *sizes"
VARIANT_ENTRY = "variant"
_OPENMP = [
    "/* With any compiler this joins GNU OpenMP's threads, which are PyTorch's too. A pragma might start others. */",
    "void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);",
    "",
]


def symbol_of(workload: Workload) -> str:
    return f"tunefarm_{workload.digest[:12]}"


def build_note(isa: Isa, threads: int) -> str:
    flags = " ".join([*isa.flags, *(["-fopenmp"] if threads > 1 else [])])
    return f"Build with gcc or clang: -O2 -ffp-contract=fast {flags}"


def cpu_heading(workload: Workload, isa: Isa, threads: int, config: Config, notes: Iterable[str] = ()) -> Lines:
    """A variant has none of its own."""
    return [] if workload.ranges else heading(workload, [*notes, build_note(isa, threads)], config)


def argument_pointers(workload: Workload) -> Lines:
    return [
        f"{pointer_type(one)}const {one.name} = arguments[{place}];" for place, one in enumerate(workload.arguments)
    ]


def with_sizes(ranges: Sequence[Variable], body: Lines, array: str = "sizes") -> Lines:
    """Starts a function's body by declaring the run-time sizes that it uses."""
    words = set(re.findall(r"\w+", " ".join(body))) if ranges else set()
    return [*(f"const long {one} = {array}[{place}];" for place, one in enumerate(ranges) if one.name in words), *body]


def run_tasks(workload: Workload, body: Lines) -> Lines:
    signature = RUN_TASKS.replace(")", ", const long *sizes)") if workload.ranges else RUN_TASKS
    return function("", signature, with_sizes(workload.size_parameters, body))


def render_entry(
    workload: Workload,
    tasks: Index,
    threads: int,
    scratch_bytes: Index,
    shared_bytes: Index = 0,
    last: Sequence[str] = (),
) -> Lines:
    """Threads have scratch of their own, or else share the workspace. `last` runs once they are done."""
    if workload.ranges:
        return share_tasks(VARIANT_ENTRY, "", tasks, threads, scratch_bytes, workload.ranges, last)
    names = ", ".join(map(argument_words, workload.arguments))
    comment = f"Arguments: {names}. Workspace: {threads * scratch_bytes + shared_bytes} bytes, aligned to 64."
    return share_tasks(symbol_of(workload), comment, tasks, threads, scratch_bytes, (), last)


def share_tasks(
    symbol: str,
    comment: str,
    tasks: Index,
    threads: int,
    scratch_bytes: Index,
    ranges: Sequence[Variable] = (),
    after: Sequence[str] = (),
) -> Lines:
    """Each thread calls `run_tasks` with an equal share of the tasks, and with its own scratch in the workspace."""
    sizes, shared_sizes, field = (", sizes", ", call->sizes", " const long *sizes;") if ranges else ("", "", "")
    lines, body = [], [f"run_tasks(arguments, (char *)workspace, 0, {tasks}{sizes});"]
    if threads > 1:
        part = Variable("part")
        scratch = Variable("call->workspace") + part * scratch_bytes
        first, last = part * tasks // threads, (part + 1) * tasks // threads
        parts = f"for (long part; (part = __atomic_fetch_add(&call->parts_taken, 1, __ATOMIC_RELAXED)) < {threads};)"
        share = block(parts, [f"run_tasks(call->arguments, {scratch}, {first}, {last}{shared_sizes});"])
        lines = [*_OPENMP, f"struct call {{ void *const *arguments; char *workspace; long parts_taken;{field} }};", ""]
        each = ["struct call *call = data;", *with_sizes(ranges, share, "call->sizes")]
        lines += function("", "static void run_thread(void *data)", each)
        alone = (
            block(f"if ({tasks} == 1)", [*body, *after, "return 0;"]) if bounds(tasks)[0] <= 1 < largest(tasks) else []
        )
        body = [*alone, f"struct call call = {{arguments, workspace, 0{sizes}}};"]
        body.append(f"GOMP_parallel(run_thread, &call, {threads}, 0);")
    signature = f"int {symbol}(void *const *arguments, void *workspace)"
    if ranges:
        signature = f"static int {symbol}({RANGED_PARAMETERS})"
    return [*lines, *function(comment, signature, [*with_sizes(ranges, body), *after, "return 0;"])]


def cpu_source(
    workload: Workload,
    isa: Isa,
    lines: Lines,
    threads: int,
    scratch_bytes: Index,
    tiles: Mapping[str, tuple[int, ...]],
    packing: Packing | None = None,
    shared_bytes: Index = 0,
) -> Source:
    """`tiles` has `RangeVariant.tiles` by each size's name. A size that it leaves out is only shared among threads."""
    workspace_bytes, variant = threads * scratch_bytes + shared_bytes, None
    if workload.ranges:
        variant = RangeVariant(str(workspace_bytes), tuple(tiles.get(one.name, (threads,)) for one in workload.ranges))
    entrypoint = Entrypoint(symbol_of(workload), largest(workspace_bytes), isa.requires, packing=packing)
    return Source("\n".join(lines), entrypoint, threads, variant=variant)
