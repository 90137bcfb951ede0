"""Users' kernels that are built, checked and exported in the test's own process."""

import tunefarm
from tests.support.kernels import default_build, loaded
from tunefarm.core.schedule import Build
from tunefarm.formats.exports.writing import ExportedKernel, write_export
from tunefarm.runtime.host import cpu_target


def array(name, role="in", shape=(16,), dtype="float32", **more):
    return {"name": name, "dtype": dtype, "shape": list(shape), "role": role, **more}


def own_kernel(source, kernel="f", arguments=None, parameters=None, **more):
    arguments, parameters = arguments or [array("y", "out"), array("x")], parameters or {"way": [0]}
    return tunefarm.custom_kernel(kernel, source, arguments=arguments, parameters=parameters, **more)


def built(workload, target=None):
    build = default_build(workload, target)
    assert isinstance(build, Build), build.message
    return build


def callable_kernel(workload):
    return loaded(workload, built(workload).binary)


def exported(folder, workload, target=None):
    """Returns the name of the kernel's function."""
    build, name = built(workload, target), (target or cpu_target()).name
    unverified = {"match": "predicted", "verified": False, "latency_us": None, "origin": "predicted"}
    schedule = tunefarm.ScheduleInfo(**unverified, template="t", config={}, workload=str(workload), target=name)
    write_export(folder, [ExportedKernel(workload, schedule, build.binary, build.source, build.compiler)])
    return build.binary.entrypoint.symbol
