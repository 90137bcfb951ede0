"""On PYTHONPATH, this makes every Python process keep its PTX for the stand-in driver."""

from tests.gpu.stand_in.ptx_store import keeping
from tunefarm.kernels.cuda.nvrtc import Nvrtc

Nvrtc.compile = keeping(Nvrtc.compile)
