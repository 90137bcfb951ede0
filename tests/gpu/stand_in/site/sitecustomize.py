"""On PYTHONPATH, this makes every Python process keep its PTX for the stand-in driver."""

from tests.support.site import shortcuts

shortcuts.take_on_import()

from tests.gpu.stand_in.ptx_store import keeping  # noqa: E402
from tunefarm.kernels.cuda.nvrtc import Nvrtc  # noqa: E402

Nvrtc.compile = keeping(Nvrtc.compile)
