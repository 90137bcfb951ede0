"""Where the backend's kernels come from: an export, or a farm's cache, or tuning."""

import contextlib
import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import torch

from tunefarm.core.budget import Budget
from tunefarm.core.errors import CacheMissError, InputError, TunefarmError, suggestion
from tunefarm.core.host.home import state_folder
from tunefarm.core.reports import JobFailedError
from tunefarm.core.sizes import positive_int
from tunefarm.core.workload import Workload
from tunefarm.formats.bundle import load
from tunefarm.pytorch.state import STATE
from tunefarm.runtime.cuda.gpu import visible_gpus
from tunefarm.runtime.kernel import Kernel

log = logging.getLogger("tunefarm")


@dataclass(frozen=True)
class Supply:
    """The backend's options."""

    trials: int = 0
    bundle: Path | None = None
    compare: bool = True

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        names = [field.name for field in fields(cls)]
        for name in options.keys() - names:
            raise InputError(f"unknown option {name!r}; {suggestion(name, names) or 'use ' + ', '.join(names)}")
        trials, bundle, compare = options.get("trials") or 0, options.get("bundle"), options.get("compare", True)
        if trials:
            Budget(positive_int("trials", trials))
        if not isinstance(compare, bool):
            raise InputError(f"compare is {compare!r}; give True or False")
        if bundle is not None and not (bundle and isinstance(bundle, str | os.PathLike)):
            raise InputError(f"bundle is {bundle!r}; give the folder of an export, or leave it out")
        if bundle and trials:
            raise InputError("a bundle is used alone, with no farm to tune on; give either bundle or trials")
        if bundle:
            load(bundle)
        return cls(trials, Path(bundle).absolute() if bundle else None, compare)

    def kernels(self, workloads: Collection[Workload], device: torch.device) -> dict[Workload, Kernel]:
        """Those that are verified, and that this device can run."""
        origin = self.bundle or os.environ.get("TUNEFARM_TRACKER") or state_folder()
        if wanted := [one for one in workloads if (one, device, origin) not in STATE.kernels]:
            found = self._exported(wanted, device) if self.bundle else self._cached(wanted, device)
            STATE.kernels.update(((one, device, origin), kernel) for one, kernel in found.items())
        return {one: kernel for one in workloads if (kernel := STATE.kernels.get((one, device, origin)))}

    def _exported(self, workloads: Collection[Workload], device: torch.device) -> dict[Workload, Kernel]:
        bundle, found = load(self.bundle or ""), {}
        for workload in workloads:
            try:
                if workload in bundle and bundle[workload]._verified_on(_ordinal(device)):
                    found[workload] = bundle[workload]
            except TunefarmError as error:
                log.warning("tunefarm leaves %s to PyTorch: %s", workload, error)
        return found

    def _cached(self, workloads: Collection[Workload], device: torch.device) -> dict[Workload, Kernel]:
        from tunefarm.client.farm import connect  # With a bundle, no gRPC is loaded.

        found: dict[Workload, Kernel] = {}
        try:
            target = "cpu" if device.type == "cpu" else visible_gpus()[device.index].target.device_class
            with connect() as farm:
                for workload in workloads:
                    with contextlib.suppress(CacheMissError):
                        found[workload] = farm.load(workload, target=target)
                    if self.trials and workload not in found:
                        log.warning("tunefarm is tuning %s", workload.simplified())
                        try:
                            farm.tune(workload.simplified(), target=target, trials=self.trials)
                            found[workload] = farm.load(workload, target=target)
                        except (JobFailedError, CacheMissError) as error:
                            log.warning("tunefarm leaves it to PyTorch: %s", error)
        except TunefarmError as error:
            if self.trials:
                raise
            log.warning("tunefarm cannot look its kernels up, so PyTorch does the work: %s", error)
        return {one: kernel for one, kernel in found.items() if kernel._verified_on(_ordinal(device))}


def _ordinal(device: torch.device) -> int | None:
    return device.index if device.type == "cuda" else None
