import pytest

import tunefarm
from tests.support.kernels import made_up_target
from tunefarm.core.schedule import Entrypoint
from tunefarm.kernels import backends
from tunefarm.kernels.space import Source
from tunefarm_api.v1 import common_pb2, jobs_pb2
from tunefarm_api.v1.jobs_pb2_grpc import JobsStub
from tunefarm_tracker.services import paging
from tunefarm_tracker.store.tables import jobs

WORKLOAD = tunefarm.matmul(48, 80, 40)


def test_a_submitter_has_only_so_many_unfinished_jobs_and_lists_come_in_pages(rig_on_each_store, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_UNFINISHED", 3), monkeypatch.setattr(paging, "_PAGE", 2)
    rig, ada = rig_on_each_store, rig_on_each_store.connect_as("submitter", "ada")
    first, *_ = (ada.submit(WORKLOAD) for _ in range(3))
    with pytest.raises(tunefarm.TunefarmError, match="ada has 3 unfinished jobs"):
        ada.submit(WORKLOAD)
    first.cancel(), ada.submit(WORKLOAD), rig.farm.submit(WORKLOAD)
    page = rig.admin.call(JobsStub, "ListJobs", jobs_pb2.ListJobsRequest(page=common_pb2.Page(size=10**6)))
    assert (len(page.items), len(ada.jobs())) == (2, 5)


def test_a_message_that_is_too_large_is_refused(rig):
    with pytest.raises(tunefarm.InputError, match="at most 64 MiB"):
        rig.admin.call(JobsStub, "SubmitJob", jobs_pb2.SubmitJobRequest(workload_json="x" * (65 << 20)))


@pytest.mark.parametrize(
    ("text", "part"), [(" " * (5 << 20), "source"), ("char large[6 << 20] = {1};", "binary")], ids=lambda one: one[:6]
)
def test_a_kernel_that_is_too_large_is_invalid(text, part):
    result = backends.compile_for(made_up_target(), Source(text, Entrypoint("kernel", 0, ())))
    assert (result.outcome, f"its {part} is larger" in result.message) == ("invalid", True)
