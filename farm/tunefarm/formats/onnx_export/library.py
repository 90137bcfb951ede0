"""Writes the tables that tell the library's fixed code of one model's operators, and builds the library."""

import math
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

from tunefarm.core.index import Index, Variable, bounds, substitute
from tunefarm.core.keys import digest_json
from tunefarm.core.schedule import Entrypoint, Launch
from tunefarm.core.sizes import spelt_size
from tunefarm.formats.exports.writing import ExportedKernel
from tunefarm.formats.onnx.tensors import KINDS
from tunefarm.formats.onnx_export.calls import Call, Case, place_among
from tunefarm.formats.onnx_export.formulas import Axis, Formula
from tunefarm.kernels.cpu.compiler import link_plugin
from tunefarm.kernels.cpu.isa import isa_requiring
from tunefarm.kernels.dispatching import by_table
from tunefarm.kernels.text import Lines, block, function


class Library:
    """Calls that differ only in their tensors share an operator. A model can be run only with its own library."""

    def __init__(
        self,
        calls: Sequence[Call],
        entrypoint: Entrypoint,
        inputs: Mapping[str, int],
        axes: Mapping[str, Axis],
        choices: Mapping[str, Sequence[Index]],
    ) -> None:
        """`entrypoint` is that of any kernel for the target. `choices` has what each symbolic size may be."""
        self._entrypoint, self._choices = entrypoint, choices
        self._sizes = {name: Variable(f"measured[{place_among(inputs, axes[name])}]") for name in choices}
        self._kernels = {_symbol(case.kernel): case.kernel for call in calls for case in call.cases}
        self._operators: dict[str, tuple[Lines, str]] = {}
        self.names = {call: self._add(call) for call in calls}
        self.domain = f"ai.tunefarm.{digest_json([self._check_sizes(), sorted(self._operators)])[:12]}"

    def build(self) -> bytes:
        on_gpu, fixed = self._entrypoint.backend.accelerator, resources.files(__package__) / "c"
        files = {name: (fixed / name).read_text() for name in ("operators.c", "ort.h", "tables.h")}
        files |= {"device.h": (fixed / ("cuda.h" if on_gpu else "cpu.h")).read_text(), "model.h": self._tables()}
        files |= {} if on_gpu else {f"{symbol}.c": kernel.source for symbol, kernel in self._kernels.items()}
        return link_plugin(files, None if on_gpu else isa_requiring(self._entrypoint.requires))

    def _tables(self) -> str:
        features = () if self._entrypoint.backend.accelerator else self._entrypoint.requires
        lines = [
            f'#define DOMAIN "{self.domain}"',
            "#define FEATURES(F) " + " ".join(f"F({one})" for one in features),
            "",
        ]
        lines += [line for kernel in self._kernels.values() for line in _kernel(kernel)]
        lines += [*self._check_sizes(), *(line for own, _ in self._operators.values() for line in own)]
        entries = [*(f"{{{entry}}}," for _, entry in self._operators.values()), "{.name = NULL}"]
        return "\n".join([*lines, *block("static struct operator operators[] =", entries), ";", ""])

    def _check_sizes(self) -> Lines:
        body = []
        for name, choices in self._choices.items():
            size, exported = self._sizes[name], ",".join(str(spelt_size(one)) for one in choices)
            inside = " || ".join(f"({_holds(size, one)})" for one in choices)
            body.append(f"if (!({inside})) return outside_range({_text(name)}, {size}, {_text(exported)});")
        return function("", "static Status check_sizes(const int64_t *measured)", [*body, "return NULL;"])

    def _add(self, call: Call) -> str:
        workload, symbols = call.site.workload, list(dict.fromkeys(_symbol(case.kernel) for case in call.cases))
        shapes = [*(call.expected.get(place, ()) for place in range(len(call.site.operands))), call.output]
        choose = [
            f"work->shapes[{place}][{axis}] = {_index(one, call)};"
            for place, shape in enumerate(shapes)
            for axis, one in enumerate(shape)
        ]
        for case in call.cases:
            inside = " && ".join(_holds(self._sizes[name], size) for name, size in case.bounds.items())
            sizes = [f"work->sizes[{place}] = {size};" for place, size in enumerate(_kernel_sizes(case, call))]
            choose += block(f"if ({inside or 1})", [*sizes, f"return {symbols.index(_symbol(case.kernel))};"])
        fields = {
            "arguments": len(workload.arguments),
            "types": _listed(KINDS[one.dtype] for one in workload.arguments),
            "measured_sizes": sum(call.measured.values()),
            "ranks": _listed(map(len, shapes)),
            "constant": -1 if workload.constant_place is None else workload.constant_place,
            "constant_may_vary": int(call.constant_may_vary),
            "kernel_count": len(symbols),
        }
        name = f"{str(workload.simplified()).split()[0].capitalize()}_{digest_json([choose, fields, symbols])[:8]}"
        signature = f"static int choose_{name}(const int64_t *measured, struct work *work)"
        lines = [
            f"static const struct kernel *const kernels_{name}[] = {_listed(f'&{one}_kernel' for one in symbols)};"
        ]
        fields |= {"name": _text(name), "kernels": f"kernels_{name}", "choose": f"choose_{name}"}
        self._operators[name] = [*lines, *function("", signature, [*choose, "return -1;"])], _fields(fields)
        return name


def _symbol(kernel: ExportedKernel) -> str:
    return kernel.binary.entrypoint.symbol


def _text(text: str) -> str:
    """A C string. Names come from the user's file, so all but plain characters are escaped."""
    return (
        '"'
        + "".join(chr(one) if bytes([one]).isalnum() or one in b" _.,-" else f"\\{one:03o}" for one in text.encode())
        + '"'
    )


def _listed(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"


def _fields(fields: Mapping[str, object]) -> str:
    return ", ".join(f".{name} = {value}" for name, value in fields.items())


def _holds(size: Variable, choice: Index) -> str:
    low, high = bounds(choice)
    return f"{size} == {low}" if low == high else f"{low} <= {size} && {size} <= {high}"


def _index(formula: Formula, call: Call) -> Index:
    factors: list[Index] = [Variable(f"measured[{call.place_of(axis)}]") for axis in formula.axes]
    return math.prod(factors, start=formula.coefficient.numerator) // formula.coefficient.denominator


def _kernel_sizes(case: Case, call: Call) -> list[Index]:
    """A KV cache has just the room for its keys, which are the last size."""
    values = {name: _index(formula, call) for name, formula in case.ranges.items()}
    sizes, dispatch = [substitute(size, values) for size in case.sizes], case.kernel.binary.entrypoint.dispatch
    return sizes + sizes[-1:] if dispatch and dispatch.max_capacity else sizes


def _kernel(kernel: ExportedKernel) -> Lines:
    entrypoint, workload, symbol = kernel.binary.entrypoint, kernel.workload, _symbol(kernel)
    dispatch, packing = entrypoint.dispatch, entrypoint.packing
    fields: dict[str, object] = {"workload": _text(str(workload)), "plan": f"plan_{symbol}"}
    fields["size_count"] = dispatch.parameters if dispatch else 0
    if packing and (place := workload.constant_place) is not None:
        fields |= {"constant_count": math.prod(workload.arguments[place].shape), "packed_bytes": packing.packed_bytes}
    if entrypoint.backend.accelerator:
        steps = [*entrypoint.steps, *([packing.launch] if packing and packing.launch else [])]
        lines = [
            f"static const _Alignas(64) unsigned char {symbol}_cubin[] = {_listed(kernel.binary.content)};",
            f"static const struct step {symbol}_steps[] = {_listed(map(_step, steps))};",
        ]
        fields |= {
            "cubin": f"{symbol}_cubin",
            "sm": entrypoint.sm,
            "steps": f"{symbol}_steps",
            "step_count": len(steps),
        }
        alignments = entrypoint.alignments or [one.item_bytes for one in workload.arguments]
        fields |= {"pack_blocks": steps[-1].grid[0], "alignments": _listed(alignments)}
    else:
        lines = [f"int {symbol}(void *const *, void *, const long *), {symbol}_pack(void *const *, void *);"]
        fields |= {"run": symbol, "pack": packing.symbol if packing else "NULL"}
    return [*lines, *_plan(kernel), f"static const struct kernel {symbol}_kernel = {{{_fields(fields)}}};", ""]


def _step(step: Launch) -> str:
    return _listed((_text(step.symbol), step.block[0], step.shared_bytes))


def _plan(kernel: ExportedKernel) -> Lines:
    entrypoint, dispatch = kernel.binary.entrypoint, kernel.binary.entrypoint.dispatch
    shapes = (one.ranged_shape or one.shape for one in kernel.workload.simplified().arguments)
    counts = [f"work->counts[{place}] = {math.prod(shape)};" for place, shape in enumerate(shapes)]
    steps = [step.symbol for step in entrypoint.steps]

    def planned(grids: Iterable[tuple[str, object]], workspace_bytes: object) -> Lines:
        launches = [
            f"work->launch[work->launches++] = (struct launch){_listed((steps.index(name), blocks))};"
            for name, blocks in grids
        ]
        return [*counts, *launches, f"return {workspace_bytes};"]

    def of_variant(number: int) -> Lines:
        assert dispatch
        variant = dispatch.variants[number]
        return planned(((one.launch, one.blocks) for one in variant.grids), variant.workspace_bytes)

    if dispatch:
        body = ["const long *sizes = work->sizes;", *by_table(dispatch, "-1", of_variant)]
    else:
        body = planned(((step.symbol, step.grid[0]) for step in entrypoint.steps), entrypoint.workspace_bytes)
    return function("", f"static long plan_{entrypoint.symbol}(struct work *work)", body)
