"""What an embedded tracker knows of its host. No other device can come, so it never waits for one."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from tunefarm.core.backends import backend_named
from tunefarm.core.errors import TunefarmError
from tunefarm.core.reports import DeviceInfo
from tunefarm.core.target import Device, Target
from tunefarm.core.workload import Workload
from tunefarm_tracker.fleet.leases import Member


@dataclass(frozen=True)
class EmbeddedHost:
    agents: Mapping[Device, Callable[[], None]]
    """GPUs come first. Each call returns once the device's agent has joined, or raises why it cannot."""
    gpu_trouble: str = ""

    @property
    def targets(self) -> list[Target]:
        return list(dict.fromkeys(device.target for device in self.agents))

    @property
    def usual_devices(self) -> list[Device]:
        """The first GPU and the CPU. On a shared host, any other GPU may be somebody else's."""
        return list({device.target.backend: device for device in reversed(list(self.agents))}.values())

    def default_target(self, workload: Workload) -> str:
        if self.gpu_trouble and (not workload.backend or backend_named(workload.backend).accelerator):
            raise TunefarmError(self.gpu_trouble + ("" if workload.backend else " (or pass --target cpu)"))
        for target in self.targets:
            if target.suits(workload):
                return target.name
        raise TunefarmError("this kernel is for a GPU, and this host has none; pass --tracker, or --target to a query")

    def devices(self, asked: str, allowed: Collection[Target]) -> list[Device]:
        if found := [device for device in self.agents if device.target in allowed]:
            return found[:1]
        raise TunefarmError(
            self.gpu_trouble
            or f"this host has no {asked} device, only {', '.join(target.name for target in self.targets)}; start "
            "`tunefarm tracker`, run `tunefarm agent` on a host that has one, and pass --tracker"
        )

    def describe(self, member: Member) -> DeviceInfo:
        """Describes a device. One of this host's is not offline for want of an agent, since a job starts one."""
        if member.session or not any(device.id == member.device.id for device in self.agents):
            return member.describe()
        state = "idle" if member.state == "offline" else member.state
        note = member.health.note or "its agent starts when it is needed"
        return replace(member.describe(), state=state, note=note, offline=False)

    async def start(self, devices: Collection[Device]) -> None:
        """Starts the devices' agents, and raises only if none of them can join."""
        starts = (asyncio.to_thread(self.agents[device]) for device in devices)
        failures = [result for result in await asyncio.gather(*starts, return_exceptions=True) if result]
        if len(failures) == len(devices):
            raise failures[0]
