"""Other ways to search a recording. Each gives, for every seed, the rows that it measured, in order."""

import contextlib
import io
import json
import random
import tempfile
import warnings
from pathlib import Path

import numpy as np

from tunefarm.core.choices import Choices

_MAX_ASKS = 5  # For each trial, before a sampler that keeps repeating itself is given a random row.
_MAX_STARTS = 20  # A strategy that ends before the budget does is started again.


def at_random(recording, trials, seeds):
    return [random.Random(seed).sample(recording.rows, trials) for seed in range(seeds)]


def best_rows_first(recording, pool, trials):
    """Orders rows by their mean normalised speed in the pool. It draws nothing, so one run is all."""
    bests = [min(row.result.latency_us or np.inf for row in other.rows) for other in pool]

    def worth(row):
        found = (other.find(row.config) for other in pool)
        return sum(best / (one.result.latency_us or np.inf) for best, one in zip(bests, found, strict=True) if one)

    return [sorted(recording.rows, key=worth, reverse=True)[:trials]]


def tpe(recording, trials, seeds, ordered):
    """Knobs are integers or categories. An illegal point moves to the nearest row, and a repeat costs no trial."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    choices = Choices.of([row.config for row in recording.rows])
    grid, spans = np.array(choices.rows), np.array([len(values) for values in choices.values.values()])
    worst_us = max(row.result.latency_us or 0 for row in recording.rows)
    runs = []
    for seed in range(seeds):
        study, measured, rng = (
            optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed)),
            {},
            random.Random(seed),
        )
        while len(measured) < trials:
            for _ in range(_MAX_ASKS):
                trial = study.ask()
                asked = [
                    trial.suggest_int(name, 0, len(own) - 1)
                    if ordered
                    else trial.suggest_categorical(name, range(len(own)))
                    for name, own in choices.values.items()
                ]
                places = grid[np.argmin(np.abs(grid - asked) @ (1 / spans))]
                row = recording.find(
                    {name: own[at] for (name, own), at in zip(choices.values.items(), places, strict=True)}
                )
                study.tell(trial, row.result.latency_us or 2 * worst_us)
                if row.number not in measured:
                    break
            else:
                row = rng.choice(recording.rows)
            measured[row.number] = row
        runs.append(list(measured.values()))
    return runs


def kernel_tuner(recording, trials, seeds, strategy):
    """Searches in Kernel Tuner's own simulation mode, with the strategy's default options."""
    from kernel_tuner import interface, tune_kernel, util

    values = {name: list(own) for name, own in Choices.of([row.config for row in recording.rows]).values.items()}
    runs = []

    class EverySeed:
        """A strategy that runs the real one many times, so that the space is built once."""

        @staticmethod
        def tune(searchspace, runner, options):
            for seed in range(seeds):
                random.seed(seed), np.random.seed(seed)
                runner.visited_results.clear()
                options["budget"] = util.TuningBudget(None, trials)
                results = []
                for _ in range(_MAX_STARTS):
                    if not options["budget"].is_done():
                        results += interface.strategy_map[strategy].tune(searchspace, runner, options)
                rows = (recording.find({name: result[name] for name in values}) for result in results)
                runs.append(list({row.number: row for row in rows if row}.values())[:trials])
            return results

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        cache = Path(folder, "cache.json")
        cache.write_text(json.dumps(_as_cache(recording, values), indent=0))
        listed = {tuple(row.config.values()) for row in recording.rows}
        source = "__global__ void kernel() {}"
        tune_kernel(
            *("kernel", source, 1, [], values),
            restrictions=_membership(listed, list(values)),
            strategy=EverySeed,
            strategy_options={"max_fevals": trials, "searchspace_construction_options": {"framework": "bruteforce"}},
            cache=cache,
            simulation_mode=True,
            quiet=True,
        )
    return runs


def _membership(listed, names):
    def allowed(*values, **named):
        config = named or (values[0] if isinstance(values[0], dict) else dict(zip(names, values, strict=True)))
        return tuple(config[name] for name in names) in listed

    return allowed


def _as_cache(recording, values):
    def entry(row):
        result = {"time": row.result.latency_us / 1000} if row.result.latency_us else {"time": "RuntimeFailedConfig"}
        return {**row.config, **result, "compile_time": 0, "verification_time": 0, "benchmark_time": 0}

    header = {"device_name": recording.device, "kernel_name": "kernel", "problem_size": 1, "objective": "time"}
    cache = {",".join(map(str, row.config.values())): entry(row) for row in recording.rows}
    return {**header, "tune_params_keys": list(values), "tune_params": values, "cache": cache}
