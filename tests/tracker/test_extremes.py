"""Extreme values in each field of each RPC get a sound answer or a clear refusal."""

import contextlib
import functools
import importlib
import json
import math
import pkgutil
import random
import secrets

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

import tunefarm
from tests.support.farms import TOKEN
from tests.support.jobs import scale_job
from tests.support.kernels import made_up_target
from tunefarm.core.gpus import catalogued
from tunefarm.core.recording import Recorded, Recording, Row, TemplateRecording
from tunefarm.core.sharing import SharedSchedule
from tunefarm.core.target import Problem
from tunefarm.core.trial import Measurement, Outcome
from tunefarm.kernels.backends import space_for
from tunefarm.wire import messages, model_messages
from tunefarm_api import v1

WORKLOAD = tunefarm.matmul(48, 80, 40)
CLEAR = {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION", "ABORTED"}
TEXTS = ["", "\0", "\U0001f600" * 1000, "9" * 30, "x" * 100_000]
NUMBERS = {
    FieldDescriptor.CPPTYPE_INT32: [-(2**31), 2**31 - 1],
    FieldDescriptor.CPPTYPE_UINT32: [0, 2**31 - 1, 2**32 - 1],
    FieldDescriptor.CPPTYPE_INT64: [-(2**63), -1, 0, 2**31 - 1, 2**31, 2**63 - 1],
    FieldDescriptor.CPPTYPE_UINT64: [0, 2**63 - 1, 2**64 - 1],
    FieldDescriptor.CPPTYPE_DOUBLE: [math.nan, math.inf, -math.inf, -1e308, 5e-324, 1e308],
    FieldDescriptor.CPPTYPE_BOOL: [False, True],
}
IN_JSON = [
    *(0, -1, 1, 4093, 10**9, 10**12, 2**63, 10**400, 1e308, math.nan, math.inf, None, True, [], {}, [[1]]),
    *("", "\0", "\ud800", "1..2147483647", "x" * 3000),
]


class Caller:
    def __init__(self, channel):
        self._channel, self.unclear = channel, []
        names = (module.name for module in pkgutil.iter_modules(v1.__path__) if module.name.endswith("_pb2"))
        files = (importlib.import_module(f"{v1.__name__}.{name}").DESCRIPTOR for name in names)
        self.methods = {
            one.name: one for file in files for own in file.services_by_name.values() for one in own.methods
        }

    def send(self, name, request, about=""):
        method = self.methods[name]
        call = self._channel.unary_unary(f"/{method.containing_service.full_name}/{name}")
        content = request if isinstance(request, bytes) else request.SerializeToString()
        try:
            call(content, timeout=100, metadata=[("authorization", f"Bearer {TOKEN}")])
        except grpc.RpcError as error:
            if error.code().name not in CLEAR or not error.details() or "gave up" in error.details():
                self.unclear.append(f"{name} {about[:150]}: {error.code().name} {error.details()[:80]}")
            return error.details()
        return ""

    def request(self, name, **fields):
        return GetMessageClass(self.methods[name].input_type)(**fields)


@contextlib.contextmanager
def calling(rig):
    with grpc.insecure_channel(rig.address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield (caller := Caller(channel))
    assert not caller.unclear, "\n".join(caller.unclear)
    assert rig.farm.query(WORKLOAD, target="t4").match == "predicted"


def changes(message):
    """Yields a description and a function for each way to make one field extreme, however deep it lies."""
    for field in message.DESCRIPTOR.fields:
        name, value = field.name, getattr(message, field.name)
        if isinstance(value, Message):
            yield from within(name, value, lambda one, name=name: getattr(one, name))
        elif isinstance(value, str | bytes | int | float):
            for extreme in extremes(field):
                yield f"{name}={extreme!r:.30}", lambda one, name=name, extreme=extreme: setattr(one, name, extreme)
        else:
            yield f"no {name}", lambda one, name=name: one.ClearField(name)
            is_map = field.message_type and field.message_type.GetOptions().map_entry
            for about, change in (changes_of_a_map if is_map else changes_of_a_list)(field, value):
                yield f"{name}{about}", lambda one, name=name, change=change: change(getattr(one, name))


def within(name, message, find):
    for about, change in changes(message):
        yield f"{name}.{about}", lambda one, change=change: change(find(one))


def changes_of_a_list(field, items):
    if field.message_type:
        usual = items[0] if items else GetMessageClass(field.message_type)()
        yield from within("", usual, lambda own: own[0] if own else own.add())
    else:
        usual = extremes(field)[0]
        for extreme in extremes(field):
            yield f"=[{extreme!r:.30}]", lambda own, extreme=extreme: own.__setitem__(slice(0, 1), [extreme])
    yield " many", lambda own: own.extend([usual] * 10_001)


def changes_of_a_map(field, items):
    key, value = field.message_type.fields
    first = min(items, default=extremes(key)[0])
    for extreme in extremes(key):
        yield f"[{extreme!r:.30}]", lambda own, extreme=extreme: own[extreme]
    if value.message_type:
        yield from within("", items[first], lambda own: own[first])
    else:
        for extreme in extremes(value):
            yield f"[]={extreme!r:.30}", lambda own, extreme=extreme: own.__setitem__(first, extreme)
    yield " many", lambda own: [own[type(first)(number)] for number in range(1000)]


def extremes(field):
    if field.type == field.TYPE_BYTES:
        return [text.encode() for text in TEXTS]
    return TEXTS if field.type == field.TYPE_STRING else NUMBERS[field.cpp_type]


def json_changes(data):
    """Yields the data with each of its values, in turn, replaced by each extreme one."""
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        for about, value in [*((f"={one!r:.20}", one) for one in IN_JSON), *json_changes(data[key])]:
            changed = data.copy()
            changed[key] = value
            yield f".{key}{about}", changed


def shared_line(workload, target):
    space = space_for(Problem(workload, target))
    return SharedSchedule(workload, target, space.template, space.version, (space.default(),)).to_line(1.0)


def usual_fields(rig):
    """Sound requests, so that a call gets past its other fields to the one that is extreme."""
    puppet, job, gpu = rig.add_puppet(), rig.farm.submit(WORKLOAD, target="t4"), catalogued("t4")
    job.cancel()
    asked = {"workload_json": messages.write_workload(WORKLOAD), "target": "cpu"}
    submitted = {**asked, "target": "t4"}  # No device takes it.
    timed = {"outcome": "ok", "samples_us": [1.0], "by_size": [{"sizes": [1], "samples_us": [1.0]}]}
    space, result = space_for(Problem(WORKLOAD, gpu)), Measurement(Outcome.OK, (1.0,))
    recording = Recording(Recorded("gemm"), "gpu", (Row(0, {"tile": 1}, result),))
    report = TemplateRecording(WORKLOAD, gpu, space.template, space.version, (Row(0, space.default(), result),))
    device = {field.name: value for field, value in messages.write_registration(puppet.device).ListFields()}

    def sync():
        session = puppet.call("Register", messages.write_registration(puppet.device)).session
        return {"session": session, "leaving": True, "report": {"results": {1: timed}}}

    fixed = {
        **dict.fromkeys(("Query", "Explain", "RemoveEntry"), asked),
        **dict.fromkeys(("GetJob", "CancelJob"), {"id": job.id}),  # noqa: RUF024
        "ListRelatives": {"query": asked},
        "ListTrials": {"job": job.id},
        "GetSelfTest": {"target_json": device["target_json"]},
        "Register": {**device, "id": "other"},
        "ManageDevice": {"id": "other", "action": "drain"},
        "CreateToken": {"sha256": "a" * 64, "role": "reader"},
        "ImportSchedules": {"lines": [{"text": shared_line(WORKLOAD, gpu)}]},
        "ImportTrials": {
            "recordings": [model_messages.write_recording(recording)],
            "template_recordings": [model_messages.write_template_recording(report)],
        },
    }
    made = {
        "SubmitJob": lambda: {**submitted, "request_id": secrets.token_hex(8)},
        "SubmitJobs": lambda: {"jobs": [{**submitted, "request_id": secrets.token_hex(8)}]},
        "Sync": sync,
    }
    return lambda name: made[name]() if name in made else fixed.get(name, {})


def test_extreme_values_in_each_field_of_each_rpc(rig_on_each_store):
    with calling(rig_on_each_store) as caller:
        usual, sent = usual_fields(rig_on_each_store), 0
        for name in random.Random(16).sample(sorted(caller.methods), len(caller.methods)):
            assert "is not a tunefarm" in caller.send(name, b"\xff\xff")
            if usual(name) and name not in ("RemoveEntry", "ManageDevice"):
                assert caller.send(name, caller.request(name, **usual(name))) == ""
            for about, change in list(changes(caller.request(name, **usual(name)))):
                change(request := caller.request(name, **usual(name)))
                refusal, sent = caller.send(name, request, about), sent + 1
                if about.endswith(("=nan", "=inf")) or (about.endswith(" many") and "Import" not in name):
                    assert refusal, f"{name} took {about}"
        assert sent > 500


def test_extreme_values_inside_a_workloads_json(rig, tmp_path):
    common = {"dtype": "float16", "threads": 2}
    workloads = [
        tunefarm.matmul(8, 64, 128, weights="int4", group=32, epilogue="bias", out_dtype="float32", **common),
        tunefarm.attention(1, 4, 2, 64, keys=64, kv_heads=2, scale=0.5, causal=True, layout="bshd", **common),
        tunefarm.layernorm(4, 64, eps=0.5),
        tunefarm.rotary(4, 2, 64),
        tunefarm.read_job(scale_job(tmp_path)),
        Recorded("gemm", "64"),
    ]
    rig.add_puppet()
    with calling(rig) as caller:
        for about, spec in (change for workload in workloads for change in json_changes(workload.to_spec())):
            caller.send("Explain", caller.request("Explain", workload_json=json.dumps(spec)), about)


def test_extreme_values_inside_a_target_or_a_schedule(rig):
    with calling(rig) as caller:
        send = functools.partial(caller.send, "ImportSchedules")
        for target in (made_up_target(), catalogued("t4")):
            line = json.loads(shared_line(tunefarm.attention(1, 4, 1, 64, keys=64), target))
            for about, changed in json_changes(line):
                if not about.startswith((".workload.", ".about", ".latency_us")):
                    send(caller.request("ImportSchedules", lines=[{"text": json.dumps(changed)}]), about)
            for about, changed in random.Random(16).sample(list(json_changes(target.to_spec())), 12):
                caller.send("GetSelfTest", caller.request("GetSelfTest", target_json=json.dumps(changed)), about)


@pytest.mark.parametrize(
    ("workload", "words"),
    [
        (tunefarm.matmul(64, 64, 64, threads=10**12), "--threads of at most 4,096"),
        (tunefarm.attention(1, 1, 2, 10**9), "head dimension may be at most 4,096"),
        (tunefarm.rotary(1, 1, 10**9), "head dimension may be at most 4,096"),
        (tunefarm.layernorm(2**30, 2**30, residual=True), "larger than any device"),
    ],
    ids=str,
)
def test_a_workload_past_the_limits_is_refused_by_name_and_can_still_be_read_from_a_store(rig, workload, words):
    rig.add_puppet()
    for call in (rig.farm.query, rig.farm.explain, rig.farm.submit):
        with pytest.raises(tunefarm.InputError, match=words):
            call(workload)
    assert messages.read_workload(messages.write_workload(workload)) == workload
