import random
import statistics

import pytest

from tunefarm.core.trial import Observation, drift_corrected
from tunefarm_agent.timing import Timer, has_enough_samples, on_host


class Device:
    """A clock that only calls move."""

    def __init__(self, slowdown=lambda now: 1):
        self.now, self.slowdown = 0.0, slowdown

    def clock(self):
        return self.now

    def kernel(self, latency_us):
        def call():
            self.now += latency_us * 1e-6 * self.slowdown(self.now)

        return on_host(call, self.clock)


def test_warm_up_absorbs_a_device_that_is_slow_for_its_first_200_ms():
    device = Device(lambda now: 1.3 if now % 100 < 0.2 else 1)
    timer = Timer(device.clock)
    assert timer.measure(device.kernel(500)).latency_us == pytest.approx(500)
    device.now = 100  # It has been idle, and is slow again.
    assert timer.measure(device.kernel(500)).latency_us == pytest.approx(500)
    before = device.now
    timer.measure(device.kernel(500))
    assert device.now - before < 0.05


def test_a_race_keeps_ratios_true_under_drift():
    device = Device(lambda now: 1 + now)
    fast, slow = (one.samples_us for one in Timer(device.clock).race([device.kernel(100), device.kernel(110)], 1.0))
    assert len(fast) == len(slow) >= 7
    assert statistics.median(b / a for a, b in zip(fast, slow, strict=True)) == pytest.approx(1.1, rel=0.01)


def test_the_yardstick_keeps_trials_comparable_when_the_device_slows_between_them():
    device = Device(lambda now: 1.25 if now > 10 else 1)
    timer, trials = Timer(device.clock), []
    for device.now, latency_us in ((0, 100), (20, 95)):
        result = timer.measure(device.kernel(latency_us), baseline=device.kernel(110))
        trials.append(Observation({}, result.latency_us, result.baseline_us))
    assert trials[1].latency_us > trials[0].latency_us
    early, late = drift_corrected(trials)
    assert late.latency_us / early.latency_us == pytest.approx(0.95)


@pytest.mark.parametrize(
    ("samples_us", "spent_s", "best_us", "stop"),
    [
        ([100] * 3, 0.03, None, False),
        ([100] * 8, 0.03, None, True),
        ([100, 120] * 4, 0.03, 100, False),
        ([100, 120] * 4, 0.2, 100, True),
        ([140] * 3, 0.001, 100, True),
        ([140, 140, 105], 0.001, 100, False),
        ([3e6], 3, None, True),
    ],
)
def test_sampling_stops_when_stable_or_clearly_slower(samples_us, spent_s, best_us, stop):
    assert has_enough_samples(samples_us, spent_s, best_us) == stop


def test_only_a_contender_is_sampled_until_it_is_precise():
    noisy = [97, 103, 100, 98, 102, 99, 101, 100, 96, 104]
    assert not has_enough_samples(noisy, 0.03, 100)
    assert has_enough_samples([1.1 * one for one in noisy], 0.03, 100)


def knock_out(latencies_us, noise):
    rng = random.Random(0)
    device = Device(lambda _: 1 + noise * rng.random())
    timer = Timer(device.clock)
    results = timer.knock_out(list(map(device.kernel, latencies_us)), [device.kernel(3000)], 2.5, None)
    return [len(one.samples_us) for one in results], device.now


def test_a_clearly_slower_finalist_drops_out_and_close_ones_go_on():
    (first, second, slow, library), _ = knock_out([1000, 1002, 1400], noise=0.2)
    assert first == second > 2 * slow
    assert library >= 3


def test_a_final_round_ends_once_it_is_decided():
    assert knock_out([1000, 1200], noise=0.01)[1] < 1 < knock_out([1000, 1002], noise=0.3)[1]


def test_cores_that_slept_while_another_thread_pool_settled_are_woken_before_a_sample():
    slept = [-1.0]
    device = Device(lambda now: 1.5 if now - slept[0] < 0.005 else 1)

    def settle():
        slept[0] = device.now

    timer, kernel, probe = Timer(device.clock), device.kernel(100), device.kernel(400)
    for results in (timer.race([kernel, probe], 0.5, settle), timer.knock_out([kernel], [probe], 0.5, settle)):
        assert [one.latency_us for one in results] == pytest.approx([100, 400])
