"""What every CPU kernel's source starts and ends with: its heading, and the function that shares out its tasks."""

from collections.abc import Iterable

from tunefarm.core.index import Variable
from tunefarm.core.schedule import Config
from tunefarm.core.workload import Workload
from tunefarm.kernels.cpu.isa import Isa
from tunefarm.kernels.text import Lines, argument_words, block, function, heading, pointer_type

MINIMUM = ["static inline long minimum(long x, long y) { return x < y ? x : y; }", ""]
RUN_TASKS = "static void run_tasks(void *const *arguments, char *scratch, long first, long last)"
_OPENMP = [
    "/* With any compiler this joins GNU OpenMP's threads, which are PyTorch's too. A pragma might start others. */",
    "void GOMP_parallel(void (*)(void *), void *, unsigned, unsigned);",
    "",
    "struct call { void *const *arguments; char *workspace; long parts_taken; };",
    "",
]


def symbol_of(workload: Workload) -> str:
    return f"tunefarm_{workload.digest[:12]}"


def cpu_heading(workload: Workload, isa: Isa, threads: int, config: Config, notes: Iterable[str] = ()) -> Lines:
    flags = " ".join([*isa.flags, *(["-fopenmp"] if threads > 1 else [])])
    return heading(workload, [*notes, f"Build with gcc or clang: -O2 -ffp-contract=fast {flags}"], config)


def argument_pointers(workload: Workload) -> Lines:
    return [
        f"{pointer_type(one)}const {one.name} = arguments[{place}];" for place, one in enumerate(workload.arguments)
    ]


def render_entry(workload: Workload, tasks: int, threads: int, workspace_bytes: int) -> Lines:
    names = ", ".join(map(argument_words, workload.arguments))
    comment = f"Arguments: {names}. Workspace: {workspace_bytes} bytes, aligned to 64."
    return share_tasks(symbol_of(workload), comment, tasks, threads, workspace_bytes)


def share_tasks(symbol: str, comment: str, tasks: int, threads: int, workspace_bytes: int) -> Lines:
    """Each thread calls `run_tasks` with an equal share of the tasks and of the workspace."""
    lines, body = [], [f"run_tasks(arguments, (char *)workspace, 0, {tasks});"]
    if threads > 1:
        part = Variable("part")
        scratch = Variable("call->workspace") + part * (workspace_bytes // threads)
        first, last = part * tasks // threads, (part + 1) * tasks // threads
        parts = f"for (long part; (part = __atomic_fetch_add(&call->parts_taken, 1, __ATOMIC_RELAXED)) < {threads};)"
        share = block(parts, [f"run_tasks(call->arguments, {scratch}, {first}, {last});"])
        lines = [*_OPENMP, *function("", "static void run_thread(void *data)", ["struct call *call = data;", *share])]
        body = ["struct call call = {arguments, workspace, 0};", f"GOMP_parallel(run_thread, &call, {threads}, 0);"]
    return [*lines, *function(comment, f"int {symbol}(void *const *arguments, void *workspace)", [*body, "return 0;"])]
