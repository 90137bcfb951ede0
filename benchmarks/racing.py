"""Times schedules for a benchmark's verdict. Unlike in a job's final round, none drops out early."""

import numpy as np

from tunefarm.core.target import Problem
from tunefarm.kernels.backends import compile_for, space_for
from tunefarm.runtime.host import cpu_target
from tunefarm_agent.cpu.bench import CpuBench
from tunefarm_agent.timing import Timer


class _FullRace(Timer):
    def knock_out(self, kernels, references, seconds, settle):
        return self.race([*kernels, *references], seconds)


def steady_times_us(samples_us):
    """Each time is taken relative to its round's mean, which removes what slowed the whole round."""
    rounds = np.log(samples_us)
    return np.exp(np.median(rounds - rounds.mean(axis=0), axis=1) + np.median(rounds.mean(axis=0)))


def race_binaries(workload, binaries, races, seconds):
    """Each race has buffers of its own, since where they lie moves a time by a percent or two."""
    benches = (CpuBench(workload, _FullRace()) for _ in range(races))
    results = [bench.race(binaries, seconds=seconds, with_library=False).kernels for bench in benches]
    return steady_times_us(np.concatenate([[one.samples_us for one in race] for race in results], axis=1))


def times_over_last(workload, configs, races=6, seconds=0.6):
    """Returns each schedule's time over the last one's. None stands for the default."""
    space = space_for(Problem(workload, cpu_target()))
    binaries = [compile_for(cpu_target(), space.render(config or space.default())).binary for config in configs]
    distinct = list(dict.fromkeys(binaries))
    times_us = race_binaries(workload, distinct, races, seconds)[list(map(distinct.index, binaries))]
    return times_us / times_us[-1]
