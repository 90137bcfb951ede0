import itertools

import pytest

import tunefarm
from tunefarm_agent.gpu.monitor import BaselineTracker, BusyError, IfBusy, Monitor
from tunefarm_agent.gpu.nvml import POWER_CAP, THERMAL_LIMIT


class Card:
    def __init__(self, slowdowns=lambda now: 0, processes=1, busy_percent=lambda now: 0, if_busy=IfBusy.AUTO):
        self.now, self.runs, self.reasons = 0.0, 0, 0
        self.slowdowns, self.busy_percent = lambda: self.reasons, lambda: busy_percent(self.now)
        self.processes, self.monitor = lambda: processes, Monitor(self, if_busy, lambda: self.now, self.sleep)

        def kernel(_):
            self.runs, self.reasons = self.runs + 1, slowdowns(self.now)
            return 30.0 if self.reasons else 10.0

        self.sample = self.monitor.unthrottled(kernel)

    def sleep(self, seconds):
        self.now += seconds


def test_a_throttled_sample_is_taken_again():
    card = Card(lambda now: THERMAL_LIMIT if now < 0.1 else 0)
    assert (card.sample(1), card.monitor.take_conditions()) == (10, "")


def test_a_card_that_holds_its_thermal_limit_is_timed_there_after_one_wait_and_says_so():
    card = Card(lambda now: THERMAL_LIMIT | POWER_CAP)
    card.sample(1)
    waited_s = card.now
    assert ([card.sample(1) for _ in range(100)], card.now) == ([30] * 100, waited_s)
    assert card.monitor.take_conditions() == "timed while the GPU was slowed by its thermal limit"
    assert card.monitor.take_conditions() == ""


@pytest.mark.parametrize(("reasons", "if_busy"), [(0x40 | POWER_CAP, IfBusy.AUTO), (THERMAL_LIMIT, IfBusy.WAIT)])
def test_a_lasting_slowdown_that_is_refused_names_the_override_which_works(reasons, if_busy):
    with pytest.raises(BusyError, match=r"(overheating|thermal limit);.* TUNEFARM_IF_BUSY=time"):
        Card(lambda now: reasons, if_busy=if_busy).sample(1)
    card = Card(lambda now: reasons, if_busy=IfBusy.TIME)
    assert card.sample(1) == 30
    assert "slowed by" in card.monitor.take_conditions()


def test_a_card_that_always_works_at_its_power_cap_is_timed_there_with_no_rest():
    card = Card(lambda now: POWER_CAP)
    assert (card.sample(1), card.now) == (30, 0)


@pytest.mark.parametrize("limit", [POWER_CAP, THERMAL_LIMIT])
def test_a_limit_that_comes_and_goes_is_not_waited_out_for_ever(limit):
    swing = itertools.cycle([limit, limit, 0])
    card = Card(lambda now: next(swing))
    assert {card.sample(1) for _ in range(300)} == {10, 30}
    assert card.runs < 310


def test_a_working_tenant_is_noticed_and_an_idle_one_is_not():
    with pytest.raises(BusyError, match=r"another process .*60% busy"):
        Card(processes=2, busy_percent=lambda now: 60).monitor.require_exclusive()
    idle = Card(processes=2, busy_percent=lambda now: 100 if now < 2 else 0)  # Our own work takes a while to fade.
    idle.monitor.require_exclusive()
    assert 2 <= idle.now < 2.1
    assert idle.monitor.take_conditions() == ""


def test_a_desktop_is_timed_beside_and_waited_for_once_until_it_gets_busy():
    card = Card(processes=2, busy_percent=lambda now: 3 if now < 1000 else 40)
    card.monitor.require_exclusive()
    for card.now in range(100, 1000, 100):
        before = card.now
        card.monitor.require_exclusive(suspect=True)
        assert (card.now, card.monitor.take_conditions()[-20:]) == (before, "other work (3% busy)")
    card.now = 1000
    with pytest.raises(BusyError, match="40% busy"):
        card.monitor.require_exclusive()
    with pytest.raises(BusyError, match="3% busy"):
        Card(busy_percent=lambda now: 3, if_busy=IfBusy.WAIT).monitor.require_exclusive()


def test_a_tenant_that_has_left_is_no_longer_reported():
    card = Card(busy_percent=lambda now: 80 if now < 50 else 0, if_busy=IfBusy.TIME)
    card.monitor.require_exclusive()
    assert "80% busy" in card.monitor.take_conditions()
    card.now = 50
    card.monitor.require_exclusive()
    assert card.monitor.take_conditions() == ""


def test_workloads_in_a_row_do_not_each_wait_for_our_own_work_to_fade():
    card = Card(busy_percent=lambda now: 100 if now else 0)
    for card.now in range(60):
        card.monitor.survey()
        card.sample(1)
    assert card.now == 59
    card.monitor.require_exclusive()


@pytest.mark.parametrize("arrives_s", [0, 2])
def test_an_unlisted_tenant_that_came_before_a_workload_is_noticed(arrives_s):
    card = Card(busy_percent=lambda now: 60 if now >= arrives_s else 0)
    card.monitor.survey()
    card.sample(1)
    card.now += 3
    card.monitor.survey()
    with pytest.raises(BusyError, match="another process"):
        card.monitor.require_exclusive()


def test_an_unlisted_tenant_is_found_when_the_baseline_slows():
    card, baselines = Card(busy_percent=lambda now: 60 if now else 0), BaselineTracker()
    card.monitor.survey()
    baselines.note(10)
    card.now = 1
    card.monitor.require_exclusive(baselines.has_slowed(10.5))
    with pytest.raises(BusyError, match="another process"):
        card.monitor.require_exclusive(baselines.has_slowed(20))


def test_a_swinging_clock_is_looked_into_once_a_minute():
    now, suspect = 0, []
    baselines = BaselineTracker(lambda: now)
    for now, baseline_us in enumerate([10, 13] * 50):
        suspect += [now] if baselines.has_slowed(baseline_us) else []
        baselines.note(baseline_us)
    assert suspect == [1, 61]
    assert baselines.has_slowed(20)


def test_with_no_utilisation_a_listed_process_is_a_tenant_once_the_baseline_slows():
    card = Card(processes=2, busy_percent=lambda now: None)
    card.monitor.require_exclusive()
    assert "another process" in card.monitor.take_conditions()
    with pytest.raises(BusyError, match="another process"):
        card.monitor.require_exclusive(suspect=True)
    Card(busy_percent=lambda now: None).monitor.require_exclusive(suspect=True)


def test_the_flag_comes_before_the_variable_and_each_is_named_if_wrong(monkeypatch):
    monkeypatch.setenv("TUNEFARM_IF_BUSY", "yes")
    assert IfBusy.chosen("Time") is IfBusy.TIME
    with pytest.raises(tunefarm.InputError, match="TUNEFARM_IF_BUSY is 'yes'; use wait, auto or time"):
        IfBusy.chosen()
