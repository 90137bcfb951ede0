"""The kernel that packs a constant operand, once, before any call."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tunefarm.core.dtypes import DType
from tunefarm.core.index import Variable, ceil_div, total
from tunefarm.core.operators.contraction.product import Product
from tunefarm.core.schedule import Launch, Packing
from tunefarm.kernels.cuda.entry import kernel, symbol_of
from tunefarm.kernels.text import Lines

_THREADS = 128


class Packer(NamedTuple):
    """The kernel that packs a constant, if there is one."""

    packing: Packing | None = None
    source: Sequence[str] = ()


def packer_of(workload: Product, item: DType, count: int, body: Lines) -> Packer:
    """Thread `i` runs the body, to write one of `count` items of `packed`. This runs once, so it is plain."""
    symbol, constant = symbol_of(workload), workload.arguments["ab".index(workload.constant)]
    launch = Launch(f"{symbol}_copy", (ceil_div(count, _THREADS), 1, 1), (_THREADS, 1, 1), 0)
    parameters = [f"const {constant.dtype.c_type} *{constant.name}", f"{item.c_type} *packed"]
    source = kernel(launch, parameters, [f"const Index i = (Index)blockIdx.x * {_THREADS} + threadIdx.x;", *body])
    return Packer(Packing(f"{symbol}_pack", count * item.item_bytes, launch), source)


def plain_packer(workload: Product) -> Packer:
    """Copies the constant with its axes in the packed order."""
    constant = workload.arguments["ab".index(workload.constant)]
    order, shape = constant.pack_order or (), constant.shape
    i, count = Variable("i"), math.prod(shape)
    source = total(
        *(
            i // math.prod(shape[axis + 1 :]) % shape[axis] * math.prod(shape[inner] for inner in order[place + 1 :])
            for place, axis in enumerate(order)
        )
    )
    return packer_of(workload, constant.dtype, count, [f"if (i < {count}) packed[i] = {constant.name}[{source}];"])
