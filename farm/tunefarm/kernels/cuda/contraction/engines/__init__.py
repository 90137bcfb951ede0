"""The ways for a warp to multiply its tile: plain FMAs, Volta's m8n8k4, and mma.sync with ldmatrix."""

from collections.abc import Mapping

from tunefarm.core.dtypes import DType
from tunefarm.kernels.cuda.contraction.engines.base import Engine
from tunefarm.kernels.cuda.contraction.engines.fma import Fma
from tunefarm.kernels.cuda.contraction.engines.m8n8k4 import M8n8k4
from tunefarm.kernels.cuda.contraction.engines.mma import Mma
from tunefarm.kernels.cuda.instructions import instructions_for

ENGINES: Mapping[str, type[Engine]] = {"fma": Fma, "m8n8k4": M8n8k4, "mma": Mma}


def engines_for(dtype: DType, sm: int) -> tuple[str, ...]:
    return tuple(instructions_for(dtype, sm)) or ("fma",)
