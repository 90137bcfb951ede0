"""What every CPU kernel's source starts and ends with: its heading, and the function that shares out its tasks."""

import re
from collections.abc import Iterable, Mapping, Sequence

from tunefarm.core.dispatch import RangeVariant
from tunefarm.core.index import Index, Variable, bounds, ceil_div, largest
from tunefarm.core.schedule import Config, Entrypoint, Packing
from tunefarm.core.workload import Workload
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.space import Source
from tunefarm.kernels.text import Lines, argument_words, block, function, heading, pointer_type, struct

MINIMUM = ["static inline long minimum(long x, long y) { return x < y ? x : y; }", ""]
RUN_TASKS = "static void run_tasks(void *const *arguments, char *scratch, long first, long last)"
RANGED_PARAMETERS = "void *const *arguments, void *workspace, const long *sizes"
VARIANT_ENTRY = "variant"
_OPENMP = [
    "/* With any compiler this joins GNU OpenMP's threads, which are PyTorch's too. A pragma might start others. */",
    "void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);",
    "int omp_get_thread_num(void);",
    "",
]
THREAD_START_CYCLES = 6000
"""What the analytic policies charge a call that uses more than one thread."""
MAX_CHUNKS = 8
"""Each thread's share of the tasks is cut into at most this many chunks, which others may steal."""


def symbol_of(workload: Workload) -> str:
    return f"tunefarm_{workload.digest[:12]}"


def build_note(isa: Isa, threads: int) -> str:
    flags = " ".join([*isa.flags, *(["-fopenmp"] if threads > 1 else [])])
    return f"Build with gcc or clang: -O2 -ffp-contract=fast {flags}"


def cpu_heading(workload: Workload, isa: Isa, threads: int, config: Config, notes: Iterable[str] = ()) -> Lines:
    """Returns the comment that heads a source. A range's variant has none of its own."""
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
    max_chunks: int = MAX_CHUNKS,
) -> Lines:
    """Threads have scratch of their own, or else share the workspace. `last` runs once they are done."""
    if workload.ranges:
        return share_tasks(VARIANT_ENTRY, "", tasks, threads, scratch_bytes, workload.ranges, last, max_chunks)
    names = ", ".join(map(argument_words, workload.arguments))
    comment = f"Arguments: {names}. Workspace: {threads * scratch_bytes + shared_bytes} bytes, aligned to 64."
    return share_tasks(symbol_of(workload), comment, tasks, threads, scratch_bytes, (), last, max_chunks)


def share_tasks(
    symbol: str,
    comment: str,
    tasks: Index,
    threads: int,
    scratch_bytes: Index,
    ranges: Sequence[Variable] = (),
    after: Sequence[str] = (),
    max_chunks: int = MAX_CHUNKS,
) -> Lines:
    """Threads call `run_tasks` for chunks of the tasks, each with its own scratch in the workspace."""
    sizes = ", sizes" if ranges else ""
    lines, body = [], [f"run_tasks(arguments, (char *)workspace, 0, {tasks}{sizes});"]
    if threads > 1:
        lines = _run_thread(tasks, threads, scratch_bytes, ranges, max_chunks)
        alone = (
            block(f"if ({tasks} == 1)", [*body, *after, "return 0;"]) if bounds(tasks)[0] <= 1 < largest(tasks) else []
        )
        body = [*alone, f"struct call call = {{arguments, workspace{sizes}}};"]
        body.append(f"GOMP_parallel(run_thread, &call, {threads}, 0);")
    signature = f"int {symbol}(void *const *arguments, void *workspace)"
    if ranges:
        signature = f"static int {symbol}({RANGED_PARAMETERS})"
    return [*lines, *function(comment, signature, [*with_sizes(ranges, body), *after, "return 0;"])]


def _run_thread(tasks: Index, threads: int, scratch_bytes: Index, ranges: Sequence[Variable], max_chunks: int) -> Lines:
    """A thread starts on the same share in every call, so its data may still be in its own cache."""
    chunks, chunk = min(max_chunks, ceil_div(largest(tasks), threads)), Variable("chunk")
    first, last = ((Variable("share") * chunks + at) * tasks // (threads * chunks) for at in (chunk, chunk + 1))
    scratch = Variable("call->workspace") + Variable("thread") * scratch_bytes
    run = f"if (first < last) run_tasks(call->arguments, {scratch}, first, last{', call->sizes' if ranges else ''});"
    take = f"(chunk = __atomic_fetch_add(&call->shares[share].taken, 1, __ATOMIC_RELAXED)) < {chunks}"
    turn = [
        f"const long share = (thread + turn) % {threads};",
        *block(f"for (long chunk; {take};)", [f"const long first = {first}, last = {last};", run]),
    ]
    body = [
        "const long thread = omp_get_thread_num();",
        *block(f"for (long turn = 0; turn < {threads}; turn++)", turn),
    ]
    fields = ["void *const *arguments;", "char *workspace;", *(["const long *sizes;"] if ranges else [])]
    fields.append(f"struct {{ long taken __attribute__((aligned(64))); }} shares[{threads}];")
    comment = "A thread that has done its own share steals what is left of the others'."
    each = ["struct call *call = data;", *with_sizes(ranges, body, "call->sizes")]
    return [*_OPENMP, *struct("call", fields), *function(comment, "static void run_thread(void *data)", each)]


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
