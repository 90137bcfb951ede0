"""Reads a line of `cache export`, which may have been edited or merged on its way."""

import json

from tunefarm.core.errors import InputError
from tunefarm.core.sharing import FORMAT, SharedSchedule
from tunefarm.wire.limits import admitted_target, admitted_workload
from tunefarm.wire.messages import read_config

_MAX_VARIANTS = 16
_KINDS = {"workload": dict, "target": dict, "template": str, "version": int}


def read_line(line: str) -> SharedSchedule:
    if line.startswith(("<<<<<<<", "=======", ">>>>>>>", "|||||||")):
        raise InputError("it marks a merge conflict; delete the marks, and keep the lines of both sides")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not (isinstance(fields, dict) and "format" in fields):
        raise InputError("it is not a line that `tunefarm cache export` writes, or is cut off; mend or delete it")
    if not isinstance(fields["format"], int):
        cause = f"its format is {json.dumps(fields['format'])[:40]}, so a program has changed its numbers"
        raise InputError(f"{cause}; import the file as `tunefarm cache export` wrote it")
    if fields["format"] != FORMAT:
        raise InputError(f"it has format {fields['format']}, and this release reads {FORMAT}; upgrade tunefarm")
    if wrong := [name for name, kind in _KINDS.items() if not isinstance(fields.get(name), kind)]:
        raise InputError(f"its {wrong[0]} is missing or damaged; mend or delete it")
    workload, target = admitted_workload(json.dumps(fields["workload"])), admitted_target(json.dumps(fields["target"]))
    if target.recorded or not target.suits(workload):
        raise InputError("its target is no device that can run its workload; mend or delete it")
    variants = fields.get("variants") if workload.ranges else [fields.get("config")]
    if not (isinstance(variants, list) and 0 < len(variants) <= _MAX_VARIANTS):
        raise InputError(f"a range needs a list of 1 to {_MAX_VARIANTS} variants; mend or delete it")
    configs = tuple(read_config(json.dumps(one)) for one in variants)
    return SharedSchedule(workload, target, fields["template"], fields["version"], configs)
