import random
from dataclasses import replace

import numpy as np
import pytest

import tunefarm
from tests.support.kernels import made_up_target
from tests.support.recordings import backwards, made_up, score
from tunefarm.core.recording import Row
from tunefarm.core.target import Problem
from tunefarm.core.trial import Measurement, Observation, Outcome
from tunefarm.kernels.backends import space_for
from tunefarm.kernels.opaque_space import OpaqueSpace
from tunefarm.kernels.space import Knob, Space
from tunefarm.search.pacing import has_plateaued, is_near_peak, trials_wanted
from tunefarm.search.proposing import Search
from tunefarm.search.replay import Replay

SEEDS = range(8)


@pytest.fixture
def recording(tmp_path):
    return made_up(tmp_path)


def mean_score(recording, trials, pool=()):
    replay = Replay(recording, pool)
    return np.mean([score(recording, replay.run(trials, seed)) for seed in SEEDS])


def at_random(recording, trials):
    return np.mean([score(recording, random.Random(seed).sample(recording.rows, trials)) for seed in range(200)])


def test_the_search_beats_random(recording):
    assert mean_score(recording, 30) > 0.97 > 0.9 > at_random(recording, 30)


def test_pooling_other_devices_helps(recording, tmp_path):
    pool = [made_up(tmp_path, device) for device in (1, 2)]
    assert mean_score(recording, 4, pool) > 0.97 > 0.8 > mean_score(recording, 4)


def test_a_pool_that_is_wrong_about_everything_costs_little(recording, tmp_path):
    pool = [made_up(tmp_path, device, time_ms=backwards) for device in (1, 2)]
    assert mean_score(recording, 2, pool) < 0.1
    assert mean_score(recording, 50, pool) > mean_score(recording, 50) - 0.02


def test_the_pool_teaches_which_schedules_fail(recording, tmp_path):
    def fails_often(config, device):
        return None if config["tile"] > 2 else 1 + random.Random(f"{device}{config}").random() / 10

    own, other = (made_up(tmp_path, device, time_ms=fails_often) for device in (0, 1))
    cold, pooled = (
        sum(not row.result.latency_us for seed in SEEDS for row in Replay(own, pool).run(10, seed))
        for pool in ([], [other])
    )
    assert pooled < cold / 3


def test_a_row_says_nothing_until_it_is_chosen(recording):
    run = Replay(recording).run(30, 0)
    fast = Measurement(Outcome.OK, (0.001,))
    changed = tuple(row if row in run else replace(row, result=fast) for row in reversed(recording.rows))
    assert Replay(replace(recording, rows=changed)).run(30, 0) == run


def test_a_seed_repeats_a_search_and_nothing_comes_twice(recording):
    replay = Replay(recording)
    run = replay.run(60, 3)
    assert replay.run(60, 4) != run == replay.run(60, 3)
    assert len({row.number for row in run}) == 60


@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize("works", [True, False])
def test_a_small_space_is_used_up(recording, rows, works):
    result = Measurement(Outcome.OK, (5.0,)) if works else Measurement(Outcome.CRASHED)
    small = replace(recording, rows=tuple(Row(row.number, row.config, result) for row in recording.rows[:rows]))
    assert sorted(row.number for row in Replay(small).run(100, 0)) == list(range(rows))


def test_with_no_budget_it_stops_near_the_best_and_sooner_with_a_pool(recording, tmp_path):
    cold, pooled = (
        [Replay(recording, pool).run(None, seed) for seed in range(3)] for pool in ([], [made_up(tmp_path, 1)])
    )
    assert min(score(recording, run) for run in cold + pooled) > 0.97
    assert sum(map(len, pooled)) < sum(map(len, cold)) < 300


def test_it_goes_on_while_the_best_improves():
    flat = [10.0, None] * 30
    assert has_plateaued(flat)
    assert has_plateaued([*flat, 9.9])
    assert not has_plateaued(flat[:40])
    assert not has_plateaued([*flat, 9.0])
    assert not has_plateaued([None] * 60)


def test_early_trials_wait_for_each_other_unless_devices_would_idle():
    assert (trials_wanted(3, 0, 100), trials_wanted(3, 1, 100)) == (1, 0)
    assert trials_wanted(3, 0, 1000, devices=64) > 64
    assert trials_wanted(80, 0, 100) > trials_wanted(80, 0, 2) == 2


class Bowl(Space):
    template, version = "bowl", 1
    knobs = tuple(Knob(f"k{number}", tuple(range(10))) for number in range(8))

    def default(self):
        return {knob.name: 0 for knob in self.knobs}

    def repair(self, config):
        return config

    def estimate(self, config):
        return 1 + config["k1"] / 10

    def features(self, config, resources=None):
        return {**config, "estimate": self.estimate(config)}

    def render(self, config):
        raise NotImplementedError


def test_a_baseline_comes_first_and_then_the_neighbours_best():
    hints = [{**Bowl().default(), "k0": value, "gone": 1} for value in (3, 4, 5)]
    picks = Search(Bowl(), "a", hints=hints).propose([], [], (), 3, "0")
    assert [config for config, _ in picks] == [{**Bowl().default(), "k0": value} for value in (0, 3, 4)]


def test_with_no_inference_the_analytic_policy_decides_whatever_was_measured():
    space, rng = Bowl(), random.Random(0)
    configs = [space.default(), *(space.sample(rng) for _ in range(40))]
    history, taken = (
        [Observation(one, 1 + one["k1"]) for one in configs],
        {space.schedule(one).digest for one in configs},
    )
    analytic, learned = (
        [config["k1"] for config, _ in Search(space, "a", learns=learns).propose(history, [], taken, 6, "0")]
        for learns in (False, True)
    )
    assert analytic == [9] * 6
    assert max(learned) < 3


def test_a_recording_offers_only_its_own_rows(recording):
    space, rng = space_for(recording.problem), random.Random(0)
    strange = {"BLOCK_X": 1000, "tile": 6, "way": "z"}
    configs = [space.default(), space.adapt(strange), *(space.mutate(space.sample(rng), rng) for _ in range(300))]
    assert all(map(recording.find, configs))


def test_a_guided_search_gives_up_sooner_and_one_lucky_trial_does_not_prolong_it():
    flat = [10.0] * 30
    assert has_plateaued(flat, guided=True)
    assert not has_plateaued(flat)
    assert has_plateaued([*flat, 9.5], guided=True)
    assert not has_plateaued([*flat, 9.5, 9.6], guided=True)
    assert not has_plateaued([*flat, 6.0], guided=True)


def test_two_trials_must_agree_that_the_peak_is_near():
    assert not is_near_peak([0.9, 0.99, 0.95])
    assert is_near_peak([0.9, 0.99, 0.97])


def test_no_early_trial_goes_to_a_schedule_that_the_estimate_rules_out():
    space, history = space_for(Problem(tunefarm.bmm(4, 100, 200, 64), made_up_target())), []
    search, rng = Search(space, "a"), random.Random(0)
    for _ in range(8):
        taken = {space.schedule(one.config).digest for one in history}
        picks = search.propose(history, [], taken, 4, str(len(taken)))
        history += [Observation(config, rng.uniform(1, 1.2) / space.estimate(config)) for config, _ in picks]
    floor = 0.6 * space.default_estimate
    assert min(space.estimate(one.config) for one in history) > floor
    assert np.mean([space.estimate(space.sample(rng)) < floor for _ in range(100)]) > 0.1


def test_with_nothing_known_a_middling_block_is_preferred_to_the_extremes(recording):
    class Blocks(OpaqueSpace):
        default = repair = render = None

    space = Blocks("blocks", recording.workload, dict.fromkeys(("Block_X", "block_y"), (1, 4, 16, 64)))
    least, middling, greatest = (space.estimate({"Block_X": x, "block_y": y}) for x, y in ((1, 1), (16, 4), (64, 64)))
    assert middling > max(least, greatest)
