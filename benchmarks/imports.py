"""Times `import` of made-up Kernel Tuner caches, and the start of a job on a vast space with few legal points."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import tunefarm
from benchmarks.waiting import await_exit
from tunefarm.core.host.home import database_in
from tunefarm.core.host.ownership import find_owner


def write_cache(path, count):
    names, rng = [f"knob_{place}" for place in range(7)], random.Random(0)
    with path.open("w") as file:
        file.write(
            f'{{"device_name": "made up", "kernel_name": "k", "tune_params_keys": {json.dumps(names)}, "cache": {{'
        )
        for number in range(count):
            values, times = [2 ** int(digit) for digit in f"{number:07}"], [1 + rng.random() for _ in range(7)]
            entry = {**dict(zip(names, values, strict=True)), "time": times[0], "times": times, "compile_time": 400.5}
            file.write(f'{"," if number else ""}\n"{",".join(map(str, values))}": {json.dumps(entry)}')
        file.write("}\n}")


def time_import(folder, count):
    write_cache(path := folder / "cache.json", count)
    started = time.monotonic()
    printed = subprocess.check_output([sys.executable, "-m", "tunefarm", "import", path, "--json"])
    assert json.loads(printed)["added"] == count
    took_s = time.monotonic() - started
    print(f"import of {count:,} trials ({path.stat().st_size / 1e6:.0f} MB), from a new process: {took_s:.1f} s")


def time_sparse_space(folder):
    names, started = "abcdefghijkl", time.monotonic()
    mixed = " + ".join(f"{name} * {7**place % 9973}" for place, name in enumerate(names))
    workload = tunefarm.custom_kernel(
        "work",
        f"void work(float *out) {{ volatile char own[] = {{{', '.join(names)}}}; *out = own[0] >= 0; }}",
        parameters=dict.fromkeys(names, range(10)),
        restrictions=[f"({mixed}) % 10000 == 4321"],
        arguments=[{"name": "out", "dtype": "float32", "shape": [1], "role": "out"}],
    )
    with tunefarm.connect() as farm:
        farm_s = time.monotonic() - started
        job = farm.submit(workload, trials=50)
        while not job.trials():
            time.sleep(0.05)
        first_s, result = time.monotonic() - started, job.wait()
        memory = psutil.Process(find_owner(database_in(folder)).pid).memory_info().rss
    print(f"10^12 points, one in 10,000 legal: the farm ran after {farm_s:.1f} s, and a trial ended {first_s:.1f} s in")
    print(f"{result.outcomes} after {time.monotonic() - started:.0f} s, with the tracker at {memory >> 20} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, nargs="*", default=[100_000, 1_000_000])
    for count in [0, *parser.parse_args().trials]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(TUNEFARM_HOME=folder, CUDA_VISIBLE_DEVICES="")
            time_import(Path(folder), count) if count else time_sparse_space(Path(folder))
            await_exit(Path(folder))


if __name__ == "__main__":
    main()
