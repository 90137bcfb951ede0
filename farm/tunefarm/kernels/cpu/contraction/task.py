"""A thread's `struct task`: its scratch buffers and, for a contraction, its share of a matrix and its current block."""

from collections.abc import Iterable, Mapping

from tunefarm.core.index import Index, Variable
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.cpu.contraction.plan import Plan
from tunefarm.kernels.cpu.entry import with_sizes
from tunefarm.kernels.text import Lines, struct

SCOPE = "t->"


def field(name: str) -> Variable:
    return Variable(SCOPE + name)


M_BEGIN, M_END, N_BEGIN, N_END = map(field, ("m_begin", "m_end", "n_begin", "n_end"))
M0, N0, K0, ROWS, COLUMNS, DEPTH = map(field, ("m0", "n0", "k0", "rows", "columns", "depth"))


def pointer_to(tensor: Accessor) -> Variable:
    """The task's pointer to the tensor, which is at the current matrix of the batch."""
    return field(tensor.name)


def _scratch_type(name: str) -> str:
    return "const char **" if name == "lines" else "float *"


def scratch_fields(names: Iterable[str]) -> Lines:
    return [f"{_scratch_type(name)}{name};" for name in names]


def declare_task(scratch_bytes: Mapping[str, Index]) -> Lines:
    """Declares `t`, with its buffers one after another in the thread's `scratch`."""
    lines = ["struct task task, *t = &task;"]
    offset: Index = 0
    for name, size in scratch_bytes.items():
        lines.append(f"{field(name)} = ({_scratch_type(name)})({Variable('scratch') + offset});")
        offset += size
    return lines


def sized(plan: Plan, body: Lines) -> Lines:
    return with_sizes(plan.workload.ranges, body, f"{SCOPE}sizes")


def render_task(plan: Plan) -> Lines:
    fields = [f"{tensor.pointer_type}{name};" for name, tensor in plan.view.tensors.items()]
    fields += scratch_fields(plan.scratch_bytes)
    fields += [f"float *packed_{plan.prepacked};", "long batch;"] if plan.prepacked else []
    fields += ["const unsigned char *weights;"] if plan.weights else []
    if plan.config["prefetch_block"] and plan.panelled:
        fields.append("long next_block, lines_a_row; /* Bytes to the next block, and 256ths of its panels' lines. */")
    elif plan.config["prefetch_block"]:
        fields += [f"{plan.line_type}next_line;", f"{plan.line_type}last_line;"]
    fields += ["const long *sizes;"] if plan.workload.ranges else []
    fields += [
        "long m_begin, m_end, n_begin, n_end; /* This task's share of one matrix of the batch. */",
        "long m0, n0, k0, rows, columns, depth; /* The current block. */",
    ]
    return struct("task", fields)
