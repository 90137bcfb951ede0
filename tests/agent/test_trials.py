"""Planted faults, through the real child process."""

import contextlib

import numpy as np
import pytest

import tunefarm
from tests.support.kernels import default_build, planted
from tunefarm.core.schedule import Binary, Entrypoint
from tunefarm.wire.messages import write_binary, write_workload
from tunefarm_agent.devices import find_cpu
from tunefarm_agent.sandbox import Sandbox
from tunefarm_agent.trials import DeviceFaultError, TrialRunner
from tunefarm_agent.verifying.fixed import Verifier
from tunefarm_api.v1.fleet_pb2 import Candidate, Lease, Report

SMALL = tunefarm.matmul(9, 20, 33)
OUT = "((float *)arguments[2])"


def lease(workload, *binaries, limit_s=60, **more):
    candidates = [Candidate(id=number, kernel=write_binary(binary)) for number, binary in enumerate(binaries)]
    return Lease(workload_json=write_workload(workload), candidates=candidates, run_limit_s=limit_s, **more)


@pytest.fixture(scope="module")
def good():
    return default_build(SMALL).binary


@pytest.fixture(scope="module")
def run(good):
    with contextlib.closing(Sandbox()) as sandbox:

        def run(work, self_test=good, abandon=lambda: False):
            report = Report()
            TrialRunner(sandbox, find_cpu(), lease(SMALL, self_test), abandon).run(work, report)
            return report

        yield run


@pytest.mark.parametrize(
    ("body", "outcome", "words"),
    [
        ("*(volatile int *)0 = 1", "crashed", "segmentation fault"),
        ("extern void _exit(int); _exit(0)", "crashed", "exit status 0"),
        ("return 7", "launch_error", "returned 7"),
        ("", "wrong_result", "180 of 180 outputs are wrong"),
        (f"GOOD; {OUT}[179] += 0.01f", "wrong_result", "1 of 180 outputs are wrong; out[8, 19]"),
        (f"GOOD; {OUT}[180] = 0", "wrong_result", "wrote outside out"),
        (f"GOOD; {OUT}[-1] = 0", "wrong_result", "wrote outside out"),
        ("GOOD; ((char *)workspace)[WORKSPACE_BYTES] = 0", "wrong_result", "outside its workspace"),
        ("GOOD; ((float *)arguments[1])[3] = 0", "wrong_result", "changed its input b"),
        (f"static int calls; GOOD; {OUT}[0] += calls++ > 0", "wrong_result", "when called again"),
    ],
)
def test_a_bad_kernel_gets_its_outcome_and_the_next_trial_is_unharmed(run, good, body, outcome, words):
    results = run(lease(SMALL, good, planted(body, SMALL), good)).results
    assert [results[number].outcome for number in range(3)] == ["ok", outcome, "ok"]
    assert words in results[1].message
    assert not results[1].samples_us
    assert min(results[2].samples_us) > 0


def test_a_kernel_that_never_ends_is_told_the_limit_and_its_flag(run, good):
    results = run(lease(SMALL, planted("for (;;) {}"), good, limit_s=3)).results
    assert (results[0].outcome, results[1].outcome) == ("run_timeout", "ok")
    assert "3 s" in results[0].message
    assert "--run-timeout" in results[0].message


def test_a_binary_that_does_not_load_is_a_launch_error(run):
    assert run(lease(SMALL, Binary(Entrypoint("f", 0, ()), b"junk"))).results[0].outcome == "launch_error"


def test_no_candidate_is_blamed_when_the_child_is_killed_from_outside(run):
    report = run(lease(SMALL, planted("extern int raise(int); raise(9)")))
    assert not report.results
    assert "killed" in report.failure


def test_the_device_is_blamed_when_a_known_good_kernel_fails_too(run):
    with pytest.raises(DeviceFaultError, match="known-good"):
        run(lease(SMALL, planted("")), self_test=planted(""))


def test_an_abandoned_lease_reports_no_failure(run):
    answers = iter([False] * 30)
    assert run(lease(SMALL, planted("for (;;) {}")), abandon=lambda: next(answers, True)) == Report()


def test_a_final_round_times_all_and_names_a_bad_contender(run, good):
    report = run(lease(SMALL, good, planted("*(volatile int *)0 = 1"), good, peak_probe=write_binary(planted(""))))
    assert report.results[1].outcome == "crashed"
    assert len(report.results[0].samples_us) == len(report.results[2].samples_us) >= 7
    assert len(report.peak_probe.samples_us) == len(report.library.samples_us) >= 3
    assert report.library_name.startswith("numpy")


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("depth", "dropped"), [(4096, 16), (4096, 1), (64, 1), (1 << 19, 1)])
def test_dropping_the_last_reduction_steps_is_a_wrong_result(dtype, depth, dropped):
    verifier = Verifier(tunefarm.matmul(8, 8, depth, dtype=dtype))
    a, b, out = verifier.arrays
    out[...] = np.float32(a) @ np.float32(b)
    assert verifier.fault() is None
    out[...] = np.float32(a[:, :-dropped]) @ np.float32(b[:-dropped])
    assert "outputs are wrong" in verifier.fault()


def test_a_self_test_whose_child_is_killed_is_run_again(tmp_path):
    once = planted(f'int mkdir(const char *, unsigned), raise(int); if (!mkdir("{tmp_path}/killed", 0700)) raise(9);')
    with contextlib.closing(Sandbox()) as sandbox, pytest.raises(DeviceFaultError, match="wrong_result"):
        TrialRunner(sandbox, find_cpu(), lease(SMALL, once), lambda: False).check_device()
    assert (tmp_path / "killed").exists()
