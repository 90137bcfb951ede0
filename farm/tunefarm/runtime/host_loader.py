"""Chooses among a kernel's shared libraries for this host's processor."""

import contextlib

from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.runtime.host import cpu_target
from tunefarm.runtime.host_call import HostCall
from tunefarm.runtime.library import check_features, missing_features
from tunefarm.runtime.loader import Loader, Variant


class HostLoader(Loader):
    def choose(self, gpu: int | None) -> Variant:
        if gpu is not None:
            raise InputError("the tensors are on a GPU, and this kernel is for a CPU; move them, or tune for the GPU")
        own = ""
        with contextlib.suppress(TunefarmError):
            own = cpu_target().name

        def fit(variant: Variant) -> tuple[bool, bool, bool, int]:
            entrypoint, schedule = variant.binary.entrypoint, variant.schedule
            runs = not missing_features(entrypoint)
            return runs, bool(schedule.verified), schedule.target == own, len(entrypoint.requires)

        best = max(self._variants, key=fit)
        check_features(best.binary.entrypoint)
        return best

    def load(self, gpu: int | None) -> HostCall:
        return HostCall(self._workload, self.choose(gpu).binary)
