"""Kernels for tests: good ones from the template, and planted faults."""

from tunefarm.core.reports import ScheduleInfo
from tunefarm.core.schedule import Entrypoint
from tunefarm.core.target import Problem, Target
from tunefarm.kernels.backends import compile_for, space_for
from tunefarm.kernels.space import Source
from tunefarm.runtime.host import cpu_target
from tunefarm.runtime.kernel import Kernel
from tunefarm.runtime.loader import Variant


def made_up_target(isa="avx2", model="1"):
    caches = {"l1_bytes": 32 << 10, "l2_bytes": 1 << 20, "l3_bytes": 32 << 20}
    return Target("cpu", {"vendor": "test", "family": "1", "model": model, "isa": isa, **caches})


def default_build(workload, target=None):
    space = space_for(Problem(workload, target or cpu_target()))
    return compile_for(target or cpu_target(), space.render(space.default()))


def loaded(workload, binary):
    unverified = {"match": "predicted", "verified": False, "latency_us": None, "origin": "predicted"}
    schedule = ScheduleInfo(**unverified, template="t", config={}, workload=str(workload), target="any")
    return Kernel(workload, [Variant(binary, schedule)])


def planted(body, workload=None):
    """A kernel with this body. With a workload, the body can call its default kernel as GOOD."""
    text, workspace_bytes = "", 64
    if workload:
        good = default_build(workload)
        workspace_bytes = good.binary.entrypoint.workspace_bytes
        text = f"{good.source}\n#define GOOD {good.binary.entrypoint.symbol}(arguments, workspace)\n"
        text += f"#define WORKSPACE_BYTES {workspace_bytes}\n"
    text += f"int planted(void *const *arguments, void *workspace) {{ {body}; return 0; }}"
    return compile_for(cpu_target(), Source(text, Entrypoint("planted", workspace_bytes, ()))).binary
