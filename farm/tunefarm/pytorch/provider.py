"""Where the backend's kernels come from: an export, or a farm's cache, or tuning."""

import contextlib
import functools
import logging
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from tunefarm.core.budget import Budget
from tunefarm.core.errors import CacheMissError, InputError, TunefarmError, suggestion
from tunefarm.core.host.home import state_folder
from tunefarm.core.ranges import breadth
from tunefarm.core.reports import JobFailedError
from tunefarm.core.sizes import positive_int
from tunefarm.core.workload import Workload
from tunefarm.formats.exports.loading import load
from tunefarm.pytorch.background import BACKGROUND
from tunefarm.pytorch.devices import gpu_ordinal, target_of
from tunefarm.pytorch.planning.needs import FixedNeed, Need
from tunefarm.pytorch.state import STATE
from tunefarm.runtime.kernel import Kernel

if TYPE_CHECKING:
    from tunefarm.client.farm import Farm

log = logging.getLogger("tunefarm")
AnyNeed = Need | FixedNeed


@dataclass
class KernelProvider:
    """Finds kernels as the backend's options say."""

    trials: int = 0
    bundle: Path | None = None
    compare: bool = True
    background: bool = False
    failure: str = field(default="", init=False)
    """Why the last look-up could not be made, if it could not."""

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        names = [one.name for one in fields(cls) if one.init]
        for name in options.keys() - names:
            raise InputError(f"unknown option {name!r}; {suggestion(name, names) or 'use ' + ', '.join(names)}")
        trials, bundle = options.get("trials") or 0, options.get("bundle")
        switches = {"compare": options.get("compare", True), "background": options.get("background", False)}
        if trials:
            Budget(positive_int("trials", trials))
        for name, value in switches.items():
            if not isinstance(value, bool):
                raise InputError(f"{name} is {value!r}; give True or False")
        if bundle is not None and not (bundle and isinstance(bundle, str | os.PathLike)):
            raise InputError(f"bundle is {bundle!r}; give the folder of an export, or leave it out")
        if bundle and trials:
            raise InputError("a bundle is used alone, with no farm to tune on; give either bundle or trials")
        if bundle:
            load(bundle)
        return cls(
            trials,
            Path(bundle).absolute() if bundle else None,
            switches["compare"],
            switches["background"] and not bundle,
        )

    @property
    def tunes(self) -> bool:
        """Whether all that can be done about a miss is done, or is under way."""
        return bool(self.trials) or self.background

    def kernels(self, workloads: Collection[Workload], device: torch.device) -> dict[Workload, Kernel]:
        """The fixed workloads' kernels that are verified, and that this device can run. Some may be ranges'."""
        needs = {one: FixedNeed(one) for one in workloads}
        found = self.ranges(needs.values(), device)
        return {one: found[need] for one, need in needs.items() if need in found}

    def ranges(self, needs: Collection[AnyNeed], device: torch.device) -> dict[AnyNeed, Kernel]:
        """Finds a kernel for each need, whether its sizes vary or not."""
        self.failure = ""
        source = self._source(device)
        found = {need: kernel for need in needs if (kernel := _kept(need, source))}
        missing = [need for need in needs if need not in found]
        if self.background:
            asked = {
                need: (need.wanted if self.trials else need.now, type(need), source, self.trials) for need in missing
            }
            if new := [need for need in missing if BACKGROUND.take_new(asked[need])]:
                BACKGROUND.add(functools.partial(replace(self)._fetch, new, device, source))
        elif missing:
            found |= self._exported(missing, device, source) if self.bundle else self._fetch(missing, device, source)
        return found

    def relatives(self, workload: Workload, device: torch.device) -> Collection[Workload]:
        """What is tuned at other sizes than a workload's, as of its last miss. Some may be of another kind."""
        if self.bundle:
            return list(load(self.bundle))
        return STATE.relatives.get((workload.range_variant, self._source(device)), ())

    def miss_reason(self) -> str:
        if self.background:
            return f"its kernels are being {'tuned' if self.trials else 'looked up'} in the background"
        return self._not_found()

    def _source(self, device: torch.device) -> object:
        return device, self.bundle or os.environ.get("TUNEFARM_TRACKER") or state_folder()

    def _not_found(self) -> str:
        if self.bundle:
            return self.failure or "its kernels are not in the bundle; export them"
        return self.failure or "its kernels are not in the cache; pass options={'trials': 64} to tune them"

    def _exported(self, needs: Collection[AnyNeed], device: torch.device, source: object) -> dict[AnyNeed, Kernel]:
        bundle, found = load(self.bundle or ""), {}
        for need in needs:
            for tuned in _in_order(need, bundle):
                try:
                    if (kernel := bundle[tuned if tuned.ranges else need.now])._verified_on(gpu_ordinal(device)):
                        found[need] = STATE.keep(kernel, source)
                        break
                except TunefarmError as error:
                    self.failure = f"the export's {tuned} cannot be loaded: {error}"
        return found

    def _fetch(self, needs: Collection[AnyNeed], device: torch.device, source: object) -> dict[AnyNeed, Kernel]:
        from tunefarm.client.farm import connect  # With a bundle, no gRPC is loaded.

        found: dict[AnyNeed, Kernel] = {}

        def look_up(farm: "Farm", some: Iterable[AnyNeed]) -> None:
            news = False
            for need in some:
                if (kernel := _cached(farm, need, target)) and kernel._verified_on(gpu_ordinal(device)):
                    found[need], news = STATE.keep(kernel, source), True
                elif need.wanted.ranges and not self.trials:
                    key, listed = (need.now.range_variant, source), farm._relatives(need.now, target)
                    news = news or listed != STATE.relatives.get(key, [])
                    STATE.relatives[key] = listed
            if news and self.background:
                STATE.arrivals += 1

        try:
            target = target_of(device)
            with connect() as farm:
                look_up(farm, needs)
                for wanted in dict.fromkeys(need.wanted for need in needs if self.trials and need not in found):
                    log.warning("tunefarm is tuning %s", wanted)
                    try:
                        farm._tune(wanted, Budget(self.trials, stops_early=True), target)
                    except JobFailedError as error:
                        self.failure = f"tuning failed: {error}"
                    look_up(farm, [need for need in needs if need.wanted == wanted])
        except TunefarmError as error:
            if self.tunes:
                raise
            self.failure = f"tunefarm cannot look its kernels up: {error}"
        if self.background and (missed := [str(need.wanted) for need in needs if need not in found]):
            log.warning("PyTorch goes on serving %s (%s)", "; ".join(missed), self._not_found())
        return found


def _in_order(need: AnyNeed, tuned: Iterable[Workload]) -> list[Workload]:
    """Ranks the workloads that meet the need. A fixed site prefers its own kernel, and any other the widest range."""
    able = sorted((one for one in tuned if need.is_met_by(one)), key=breadth, reverse=True)
    return sorted(able, key=lambda one: bool(one.ranges) != bool(need.wanted.ranges))


def _kept(need: AnyNeed, source: object) -> Kernel | None:
    kept = {workload: kernel for (workload, own), kernel in STATE.kernels.items() if own == source}
    return next((kept[one] for one in _in_order(need, kept)), None)


def _cached(farm: "Farm", need: AnyNeed, target: str) -> Kernel | None:
    for asked in dict.fromkeys([need.wanted, need.now]) if need.wanted.ranges else ():
        with contextlib.suppress(CacheMissError):
            if need.is_met_by((kernel := farm._load_range(asked, target)).workload):
                return kernel
    with contextlib.suppress(CacheMissError):
        if need.is_met_by(need.now):
            kernel = farm.load(need.now, target=target)
            return farm._load_range(need.now, target) if kernel.schedule.range else kernel
    return None
