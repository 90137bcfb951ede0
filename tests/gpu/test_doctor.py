from tests.support.commands import run, run_json


def test_each_gpus_architecture_is_built_for(stand_in):
    checks = {one["name"]: one for one in run_json("doctor")["items"]}
    assert "v100" in checks["driver"]["detail"]
    assert checks["NVRTC for sm_70"]["status"] == checks["NVRTC for sm_75"]["status"] == "ok"


def test_a_broken_driver_gives_its_fix(stand_in, rig, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN_INIT_ERROR", "803")
    monkeypatch.setenv("TUNEFARM_TOKEN", rig.token("agent"))
    lines = run("doctor", "--tracker", rig.address, status=1).stdout.splitlines()
    assert lines[1].split()[:2] == ["failed", "driver"] and "fix: " in lines[2] and "doctor again" not in lines[2]
