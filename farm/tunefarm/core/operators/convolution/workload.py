"""The convolution workload: `conv1d` and `conv2d`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypedDict, TypeVar, Unpack

import numpy as np

from tunefarm.core.dtypes import FLOAT32, DType, storage_dtype
from tunefarm.core.errors import InputError, suggestion
from tunefarm.core.index import Index, largest
from tunefarm.core.operators.contraction.epilogue import Step, parse_epilogue
from tunefarm.core.operators.contraction.product import Product
from tunefarm.core.operators.convolution.windows import Steps, Window, window_options, windows_of
from tunefarm.core.sizes import BATCH, checked_sizes, positive_int, spelt_size
from tunefarm.core.workload import Argument, Array, changed_options, option_words

NCHW, NHWC = "nchw", "nhwc"
_LAYOUTS = {NCHW: NCHW, NHWC: NHWC, "ncw": NCHW, "nwc": NHWC}
_Item = TypeVar("_Item")


@dataclass(frozen=True, repr=False)
class Convolution(Product):
    """`a` is the input and `b` the filters. Both have their channels where the output has them."""

    batch_size: Index
    channels: int
    filters: int
    windows: tuple[Window, ...]
    groups: int
    layout: str
    dtype: DType
    out_dtype: DType
    epilogue: tuple[Step, ...]
    threads: int
    constant: str

    @property
    def operator(self) -> str:
        return f"conv{len(self.windows)}d"

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels == self.filters

    @property
    def taps(self) -> int:
        return math.prod(one.taps for one in self.windows)

    @property
    def depth(self) -> int:
        return self.channels // self.groups * self.taps

    @property
    def pixels(self) -> int:
        """The output positions of one image."""
        return math.prod(one.outputs for one in self.windows)

    @property
    def extents(self) -> tuple[int, ...]:
        sizes, taps = [one.size for one in self.windows], [one.taps for one in self.windows]
        return largest(self.batch_size), self.channels, *sizes, self.filters, *taps

    @property
    def flops(self) -> int:
        return 2 * largest(self.batch_size) * self.pixels * self.filters * self.depth

    @property
    def rangeable(self) -> Mapping[str, Index]:
        return {BATCH: self.batch_size}

    def over(self, extents: Mapping[str, Index]) -> Self:
        return replace(self, batch_size=extents.get(BATCH, self.batch_size))

    def simplified(self) -> Self:
        return replace(self, layout=NCHW) if self.channels == self.filters == 1 else self

    def laid_out(self, first: _Item, channels: _Item, spatial: Iterable[_Item]) -> list[_Item]:
        """Puts what is known of each of a tensor's axes in the layout's order."""
        return [first, channels, *spatial] if self.layout == NCHW else [first, *spatial, channels]

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        image = self.laid_out(self.batch_size, self.channels, (one.size for one in self.windows))
        filters = self.laid_out(self.filters, self.channels // self.groups, (one.taps for one in self.windows))
        out = self.laid_out(self.batch_size, self.filters, (one.outputs for one in self.windows))
        return (
            Argument.shaped("a", self.dtype, image),
            Argument.shaped("b", self.dtype, filters, tuple(range(len(filters))) if self.constant else None),
            *(
                Argument.shaped(name, self.out_dtype, [self.filters] if name == "bias" else out)
                for name in (*self.epilogue_operands, "out")
            ),
        )

    def _named(self, inputs: Sequence[Array], dtype: type[np.floating]) -> Mapping[str, Array]:
        shape = self.laid_out(1, self.filters, [1] * len(self.windows))
        return {
            name: one.reshape(shape) if name == "bias" else one for name, one in super()._named(inputs, dtype).items()
        }

    def _summing(self, a: Array, b: Array, out: Array) -> Callable[[], object]:
        """Adds up one matrix product for each tap, so it needs no more memory than the tensors."""
        a, b, out = (one if self.layout == NCHW else np.moveaxis(one, -1, 1) for one in (a, b, out))
        windows, each = self.windows, self.channels // self.groups
        multiply: Callable[[Array, Array], Array] = np.multiply if each == 1 else np.matmul

        def call() -> None:
            padded = np.pad(a, [(0, 0), (0, 0), *((one.before, one.after) for one in windows)])
            sums = np.zeros((len(a), self.groups, self.filters // self.groups, self.pixels), out.dtype)
            for tap in np.ndindex(b.shape[2:]):
                steps = (slice(at * one.dilation, None, one.stride) for at, one in zip(tap, windows, strict=True))
                read = padded[:, :, *steps][:, :, *(slice(one.outputs) for one in windows)]
                own = np.ascontiguousarray(b[:, :, *tap]).reshape(self.groups, -1, each)
                sums += multiply(own, read.reshape(len(a), self.groups, each, -1))
            out[...] = sums.reshape(out.shape)

        return call

    def to_spec(self) -> dict[str, Any]:
        sizes = [spelt_size(self.batch_size), *self.extents[1:]]
        return {"operator": self.operator, "sizes": sizes, **self._options()}

    def _options(self) -> dict[str, Any]:
        given: dict[str, Any] = {**window_options(self.windows), "groups": self.groups, "layout": self.layout}
        given |= {"dtype": self.dtype, "out_dtype": self.out_dtype, "epilogue": list(map(str, self.epilogue))}
        given |= {"threads": self.threads, "constant": self.constant}
        usual = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "layout": NCHW}
        return changed_options(given, **usual, out_dtype=self.dtype, epilogue=[], constant="")

    def __str__(self) -> str:
        return " ".join([self.operator, *map(str, self.to_spec()["sizes"]), *option_words(self._options())])


class Options(TypedDict, total=False):
    stride: Steps
    padding: Steps
    dilation: Steps
    groups: int
    layout: str
    dtype: object
    out_dtype: object
    epilogue: str | Iterable[str]
    threads: int
    constant: str | None


def conv2d(n: int | range, c: int, h: int, w: int, k: int, r: int, s: int, **options: Unpack[Options]) -> Convolution:
    """`k` filters of `r` × `s` over `n` images of `c` channels, as PyTorch's `conv2d` computes it.

    With the layout `nchw`, `a` is `[n, c, h, w]` and `b` `[k, c / groups, r, s]`. With `nhwc`, the channels of both
    come last. The output lies as `a` does, and a bias has one value for each filter. `stride`, `padding` and
    `dilation` are one number, or one for each axis. `padding` may also be `"same"`, or top, left, bottom and right.
    """
    return _convolution({"N": n, "C": c, "H": h, "W": w, "K": k, "R": r, "S": s}, options)


def conv1d(n: int | range, c: int, w: int, k: int, s: int, **options: Unpack[Options]) -> Convolution:
    """As `conv2d`, along one axis of length `w`."""
    return _convolution({"N": n, "C": c, "W": w, "K": k, "S": s}, options)


def _convolution(given: Mapping[str, object], options: Options) -> Convolution:
    if unknown := [name for name in options if name not in (known := Options.__annotations__)]:
        raise InputError(f"unknown option {unknown[0]!r}; {suggestion(unknown[0], known) or 'use ' + ', '.join(known)}")
    batch, *rest = checked_sizes(given, {"N": BATCH})
    sizes, rank = list(map(largest, rest)), len(rest) // 2 - 1
    channels, filters, groups = sizes[0], sizes[rank + 1], positive_int("groups", options.get("groups", 1))
    if channels % groups or filters % groups:
        raise InputError(f"{groups} groups do not divide both {channels} channels and {filters} filters; change one")
    if (layout := str(options.get("layout", NCHW)).lower()) not in _LAYOUTS:
        raise InputError(f"unknown layout {options['layout']!r}; use {NCHW} or {NHWC}")
    if (constant := str(options.get("constant") or "").lower()) not in ("", "b"):
        raise InputError(f"the constant is {options['constant']!r}; only the filters can be one, so name b")
    steps = options.get("stride", 1), options.get("padding", 0), options.get("dilation", 1)
    dtype = storage_dtype(options.get("dtype", FLOAT32))
    return Convolution(
        batch,
        channels,
        filters,
        windows_of(sizes[1 : rank + 1], sizes[rank + 2 :], *steps),
        groups,
        _LAYOUTS[layout],
        dtype,
        dtype if options.get("out_dtype") is None else storage_dtype(options["out_dtype"]),
        parse_epilogue(options.get("epilogue", ())),
        positive_int("threads", options.get("threads", 1)),
        constant,
    )
