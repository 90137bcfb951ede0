from collections import Counter

import pytest

import tunefarm
from tests.support.kernels import made_up_target
from tunefarm.core.target import Device, Problem
from tunefarm.wire.channel import SessionOverError
from tunefarm_tracker.fleet.leases import Queue, Work
from tunefarm_tracker.fleet.scheduler import SILENCE_S, Scheduler
from tunefarm_tracker.fleet.shares import Claim


class Bench:
    def __init__(self):
        self.now, self.dropped = 0.0, []
        self.scheduler = Scheduler({}, lambda: self.now, lambda queue, work: self.dropped.append(work))

    def join(self, name, isa="avx2", cores=1):
        return self.scheduler.register(Device(name, name, made_up_target(isa), cores, 1 << 30))

    def spend(self, members, rounds, seconds=lambda lease: 1):
        """Seconds of device time by job. Each device in turn holds one lease."""
        spent = Counter()
        for member in members * rounds:
            self.scheduler.end_lease(member, "finished")
            lease = self.scheduler.lease(member)
            self.now += seconds(lease) / len(members)
            spent[lease.queue.claim.job] += seconds(lease)
        return spent

    def job(self, count, claim=None, **options):
        queue = Queue(Problem(tunefarm.matmul(8, 8, 8, **options), made_up_target()), 10, claim or Claim())
        works = [Work({number: None}) for number in range(count)]
        for work in works:
            self.scheduler.add(queue, work)
        return queue, works


@pytest.fixture
def bench():
    return Bench()


def test_heartbeats_do_not_extend_a_lease(bench):
    stuck, other, (_, works) = bench.join("stuck"), bench.join("other"), bench.job(1)
    session, deadline = stuck.session, bench.scheduler.lease(stuck).deadline
    while bench.now <= deadline:
        assert (stuck.state, bench.scheduler.lease(other)) == ("busy", None)
        bench.now += 5
        bench.scheduler.hear(session), bench.scheduler.hear(other.session)
        bench.scheduler.expire()
    assert stuck.state == "unhealthy"
    assert list(bench.scheduler.lease(other).works) == works
    with pytest.raises(SessionOverError):
        bench.scheduler.hear(session)


def test_a_silent_device_goes_offline_and_loses_its_lease(bench):
    member, (queue, works) = bench.join("quiet"), bench.job(2)
    bench.scheduler.lease(member)
    bench.now += SILENCE_S + 1
    bench.scheduler.expire()
    assert (member.state, list(queue.waiting)) == ("offline", works)


def test_work_that_kills_agents_is_singled_out_and_given_up(bench):
    _, works = bench.job(3)
    for _ in range(10):
        member = bench.join("victim")
        while (lease := bench.scheduler.lease(member)) and works[1] not in lease.works:
            bench.scheduler.end_lease(member, "finished")
    assert bench.dropped == [works[1]]
    assert [work.attempts for work in works] == [1, 3, 1]


def test_jobs_take_turns_and_devices_share_the_work(bench):
    members, (first, _), (second, _) = [bench.join(name) for name in "abc"], bench.job(6), bench.job(6)
    leases = [bench.scheduler.lease(member) for member in members]
    assert [(lease.queue, len(lease.works)) for lease in leases] == [(first, 2), (second, 2), (first, 2)]


def test_only_a_device_of_the_target_with_enough_cores_gets_the_work(bench):
    bench.job(1, threads=2)
    assert bench.scheduler.lease(bench.join("other target", "neon", 2)) is None
    assert bench.scheduler.lease(bench.join("one core")) is None
    assert bench.scheduler.lease(bench.join("fit", cores=2))


def test_withdrawn_work_is_never_leased_again(bench):
    member, (queue, works) = bench.join("a"), bench.job(6)
    bench.scheduler.lease(member)
    bench.scheduler.withdraw(queue)
    bench.scheduler.dismiss(member, "offline")
    assert set(bench.dropped) == set(works)
    assert bench.scheduler.lease(bench.join("b")) is None


def test_submitters_share_equally_however_many_jobs_or_slow_trials_they_bring(bench):
    for job in ("a1", "a2", "a3"):
        bench.job(2000, Claim(job, "ada", priority=100))
    bench.job(9000, Claim("b", "bo"))
    spent = bench.spend([bench.join("only")], 1500, lambda lease: 1 if lease.queue.claim.job == "b" else 4)
    assert spent["b"] / spent.total() == pytest.approx(0.5, abs=0.03)
    assert spent["a1"] == pytest.approx(spent["a3"], abs=4)


def test_priority_orders_a_submitters_own_jobs_and_precedence_passes_everyone(bench):
    members = [bench.join(name) for name in "abcd"]
    low, _ = bench.job(999, Claim("low", "ada", priority=-1))
    high, _ = bench.job(999, Claim("high", "ada"))
    bench.job(999, Claim("other", "bo"))
    assert bench.spend(members, 10) == {"high": 20, "other": 20}
    assert (bench.scheduler.fair_devices(high), bench.scheduler.fair_devices(low)) == (2, 1)
    urgent, _ = bench.job(999, Claim("urgent", "admin", precedence=1))
    assert (bench.spend(members, 10), bench.scheduler.fair_devices(urgent)) == ({"urgent": 40}, 4)


def test_a_tracker_that_was_itself_held_up_blames_no_agent(bench):
    member, _ = bench.join("a"), bench.job(1)
    bench.scheduler.lease(member)
    bench.now += 1000
    bench.scheduler.extend_deadlines(1000)
    assert (bench.scheduler.expire(), member.state) == ([], "busy")
