"""Works out which target a name means."""

from collections import Counter
from collections.abc import Collection, Iterable

from tunefarm.core.errors import InputError
from tunefarm.core.gpus import catalogued
from tunefarm.core.target import FAMILIES, RECORDING, Device, Target


def matching(asked: str, known: Collection[Target]) -> list[Target]:
    """The known targets that a name or a family allows, which for a family may be none yet."""
    families = sorted({target.family for target in known})
    if not asked and len(families) > 1:
        raise InputError(f"the fleet has several kinds of device; choose one with --target: {', '.join(families)}")
    found = sorted((target for target in known if not asked or target.answers_to(asked)), key=lambda one: one.name)
    if asked and not found and asked.lower() not in FAMILIES and not catalogued(asked):
        choices = ", ".join([*sorted(target.name for target in known)[:8], *FAMILIES])
        raise InputError(f"unknown target {asked[:80]!r}; use one of {choices}")
    return found


def recordings(asked: str, known: Collection[Target]) -> list[Target]:
    """Those of a recorded workload's targets that the name allows. One that is not known yet may still come."""
    found = sorted((target for target in known if not asked or target.answers_to(asked)), key=lambda one: one.name)
    if asked and not found and asked.lower().partition(":")[0] != RECORDING:
        choices = ", ".join([f"{RECORDING}:DEVICE", *sorted(target.name for target in known)[:8]])
        raise InputError(f"{asked[:80]!r} is no target for this recorded kernel; use {choices}")
    return found


def absence(asked: str, online: Iterable[Device]) -> str:
    """Says that no device of the kind asked for is online, and what is."""
    counts = Counter(device.target.name for device in online)
    fleet = ", ".join(f"{name} ({count})" for name, count in sorted(counts.items()))
    return f"no {asked + ' ' if asked else ''}device is online" + (f"; the fleet has {fleet}" if fleet else "")
