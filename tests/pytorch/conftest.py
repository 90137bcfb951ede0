import weakref

import pytest
import torch

from tests.support.kernels import default_build, loaded
from tests.support.models import one_thread  # noqa: F401
from tunefarm.pytorch.provider import KernelProvider
from tunefarm.runtime.kernel import Kernel


@pytest.fixture(scope="session")
def default_kernels():
    return {}


@pytest.fixture
def compiled(one_thread, monkeypatch, default_kernels):  # noqa: F811
    """Compiles with each workload's default kernel, so that no farm is needed."""

    tuned = []

    def kernel_for(need):
        able = (one for one in tuned if need.is_met_by(one) and bool(one.ranges) == bool(need.wanted.ranges))
        if (workload := next(able, None)) is None:
            tuned.append(workload := need.wanted)
        if workload not in default_kernels:
            default_kernels[workload] = loaded(workload, default_build(workload).binary)
        return default_kernels[workload]

    monkeypatch.setattr(KernelProvider, "ranges", lambda _, needs, device: {one: kernel_for(one) for one in needs})
    with torch.no_grad():
        yield lambda model, compare=False, **more: torch.compile(
            model, backend="tunefarm", options={"compare": compare}, **more
        )


@pytest.fixture
def packs(monkeypatch):
    """Gains an item whenever a weight is packed: a weak reference to the copy."""
    made, pack = [], Kernel.pack

    def counted(kernel, weight):
        packed = pack(kernel, weight)
        made.append(weakref.ref(packed))
        return packed

    monkeypatch.setattr(Kernel, "pack", counted)
    return made
