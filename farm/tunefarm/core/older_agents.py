"""Which workloads an agent from before ranges can read. It would exit on a lease for any other."""

from collections.abc import Mapping
from typing import Any

_OPTIONS = {
    "einsum": {"equation", "out_dtype", "epilogue", "constant"},
    "attention": {"keys", "scale", "mask", "causal", "layout"},
    "layernorm": {"eps", "residual"},
    "softmax": set(),
    "recording": {"kernel"},
}
_STEPS = {"bias", "residual", "relu", "gelu", "gelu_tanh", "scale"}
_DTYPES = {"float32", "float16"}


def older_agents_read(spec: Mapping[str, Any]) -> bool:
    if spec["operator"] == "custom":
        return "alignment" not in spec and all(map(_reads_argument, spec["arguments"]))
    return (
        spec["operator"] in _OPTIONS
        and spec.keys() - {"operator", "sizes", "dtype", "threads"} <= _OPTIONS[spec["operator"]]
        and {spec.get("dtype", "float32"), spec.get("out_dtype", "float32")} <= _DTYPES
        and {step.partition("=")[0] for step in spec.get("epilogue", ())} <= _STEPS
    )


def _reads_argument(argument: Mapping[str, Any]) -> bool:
    finite = not isinstance(argument.get("value", argument.get("fill")), str)
    return finite and "compare" not in argument and argument["name"] not in ("workspace", "arguments", "stream")
