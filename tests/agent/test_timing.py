import statistics

import pytest

from tunefarm_agent.timing import Timer, enough


class Device:
    """A clock that only calls move."""

    def __init__(self, slowdown=lambda now: 1):
        self.now, self.slowdown = 0.0, slowdown

    def clock(self):
        return self.now

    def kernel(self, latency_us):
        def call():
            self.now += latency_us * 1e-6 * self.slowdown(self.now)

        return call


def test_warm_up_absorbs_a_device_that_is_slow_for_its_first_200_ms():
    device = Device(lambda now: 1.3 if now % 100 < 0.2 else 1)
    timer = Timer(device.clock)
    assert statistics.median(timer.measure(device.kernel(500))) == pytest.approx(500)
    device.now = 100  # It has been idle, and is slow again.
    assert statistics.median(timer.measure(device.kernel(500))) == pytest.approx(500)
    before = device.now
    timer.measure(device.kernel(500))
    assert device.now - before < 0.05


def test_a_race_keeps_ratios_true_under_drift():
    device = Device(lambda now: 1 + now)
    fast, slow = Timer(device.clock).race([device.kernel(100), device.kernel(110)], 1.0)
    assert len(fast) == len(slow) >= 7
    assert statistics.median(b / a for a, b in zip(fast, slow, strict=True)) == pytest.approx(1.1, rel=0.01)


@pytest.mark.parametrize(
    ("samples_us", "spent_s", "best_us", "stop"),
    [
        ([100] * 3, 0.02, None, False),
        ([100] * 8, 0.02, None, True),
        ([100, 120] * 4, 0.02, 100, False),
        ([100, 120] * 4, 0.2, 100, True),
        ([140] * 3, 0.001, 100, True),
        ([140, 140, 105], 0.001, 100, False),
        ([3e6], 3, None, True),
    ],
)
def test_sampling_stops_when_stable_or_clearly_slower(samples_us, spent_s, best_us, stop):
    assert enough(samples_us, spent_s, best_us) == stop
