import pytest

from tunefarm_agent.monitor import POWER_CAP, BaselineTracker, BusyError, Monitor


class Card:
    def __init__(self, slowdowns=lambda now: 0, processes=1, busy_percent=lambda now: 0):
        self.now = 0.0
        self.slowdowns, self.busy_percent = lambda: slowdowns(self.now), lambda: busy_percent(self.now)
        self.processes, self.monitor = lambda: processes, Monitor(self, lambda: self.now, self.sleep)
        self.sample = self.monitor.unthrottled(lambda repeats: 30.0 if self.slowdowns() else 10.0)

    def sleep(self, seconds):
        self.now += seconds


def test_a_throttled_sample_is_taken_again():
    assert Card(lambda now: 0x20 if now < 0.1 else 0).sample(1) == 10


def test_lasting_heat_gives_no_sample():
    with pytest.raises(BusyError, match="heat"):
        Card(lambda now: 0x40 | POWER_CAP).sample(1)


def test_a_card_that_always_works_at_its_power_cap_is_timed_there_with_no_rest():
    card = Card(lambda now: POWER_CAP)
    assert card.sample(1) == 30
    assert card.now == 0


def test_a_working_tenant_is_noticed_and_an_idle_one_is_not():
    with pytest.raises(BusyError, match="another process"):
        Card(processes=2, busy_percent=lambda now: 60).monitor.require_exclusive()
    idle = Card(processes=2, busy_percent=lambda now: 100 if now < 2 else 0)  # Our own work takes a while to fade.
    idle.monitor.require_exclusive()
    assert 2 <= idle.now < 2.1


def test_a_tenant_that_nvml_does_not_list_is_found_when_the_yardstick_slows():
    card, pace = Card(busy_percent=lambda now: 60), BaselineTracker()
    pace.note(10)
    card.monitor.require_exclusive(pace.has_slowed(10.5))
    with pytest.raises(BusyError, match="another process"):
        card.monitor.require_exclusive(pace.has_slowed(20))
    pace.note(20)
    assert not pace.has_slowed(21)
