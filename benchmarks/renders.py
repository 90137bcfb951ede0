"""Checks a refactor of the templates: records seeded kernels before it, and compares them after it.

python -m benchmarks.renders record FOLDER     # at the earlier commit
python -m benchmarks.renders compare FOLDER    # at the later one
"""

import argparse
import difflib
import json
import random
import sys
import tempfile
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from tests.gpu.interpreted import interpret
from tests.kernels.machines import Machine
from tests.support.einsums import random_contraction, random_gpu_contraction
from tests.support.kernels import made_up_target
from tests.support.transformers import random_operator
from tunefarm.core.gpus import catalogued
from tunefarm.core.operators.reading import workload_from_spec
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import build_source, space_for

TARGETS = ("avx512", "avx2", "neon", "sm_70", "sm_75", "sm_80")
MUST_STAY = ("key", "schedule", "knobs", "default", "features", "entrypoint")


def space_on(name, workload):
    problem = Problem(workload, catalogued(name) or made_up_target(name))
    return problem, space_for(problem)


def seeded_case(seed):
    rng, name = random.Random(seed), TARGETS[seed % len(TARGETS)]
    if rng.random() < 0.4:
        workload = random_operator(rng, threads=[1]) if catalogued(name) else random_operator(rng)
    else:
        workload = random_gpu_contraction(rng) if catalogued(name) else random_contraction(rng)
    space = space_on(name, workload)[1]
    config = space.default() if rng.random() < 0.3 else space.sample(rng)
    return {"target": name, "workload": workload.to_spec(), "config": config}


def rendered(case):
    problem, space = space_on(case["target"], workload_from_spec(case["workload"]))
    build = build_source(problem.target, space.render(case["config"]))
    facts = {
        "key": problem.key,
        "schedule": space.schedule(space.repair(case["config"])).digest,
        "knobs": [asdict(knob) for knob in space.knobs],
        "default": space.default(),
        "features": {name: f"{float(value):.9g}" for name, value in space.features(case["config"]).items()},
        "entrypoint": asdict(build.binary.entrypoint),
        "source": build.source,
        "binary": build.binary.digest,
    }
    return json.loads(json.dumps(facts))


def gives_the_same_bits(case):
    """Runs the recorded source and today's on the same inputs: natively, emulated, or in the PTX interpreter."""
    workload, name = workload_from_spec(case["workload"]), case["target"]
    source, inputs = space_on(name, workload)[1].render(case["config"]), workload.make_inputs(np.random.default_rng(0))
    with tempfile.TemporaryDirectory() as folder:
        run = interpret if catalogued(name) else Machine(name, Path(folder)).run
        return (
            len({run(one, workload, inputs).tobytes() for one in (source, replace(source, text=case["source"]))}) == 1
        )


def record(folder, cases):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(cases):
        case = seeded_case(seed)
        (folder / f"{seed}.json").write_text(json.dumps({**case, **rendered(case)}))


def compare(folder):
    """Writes each changed binary's source as a diff beside its record, and says whether all that is stored stayed."""
    changes, records = Counter(), sorted(folder.glob("*.json"), key=lambda path: int(path.stem))
    for path in records:
        before = json.loads(path.read_text())
        after = rendered(before)
        changed = [name for name in after if after[name] != before[name]]
        if changed[-1:] == ["binary"] and "entrypoint" not in changed and not gives_the_same_bits(before):
            changed.append("results")
        changes.update(changed)
        path.with_suffix(".diff").unlink(missing_ok=True)
        if set(changed) - {"source"}:
            print(path.stem, before["target"], workload_from_spec(before["workload"]), "changed:", *changed)
            lines = difflib.unified_diff(*(one["source"].splitlines(keepends=True) for one in (before, after)))
            path.with_suffix(".diff").write_text("".join(lines))
    print(f"of {len(records)} kernels, changed:", dict(changes) or "nothing")
    return bool(records) and not any(changes[name] for name in MUST_STAY)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", type=int, default=360)
    options = parser.parse_args()
    if options.action == "record":
        record(options.folder, options.cases)
    else:
        sys.exit(not compare(options.folder))
