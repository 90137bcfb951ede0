"""cuBLAS as the baseline, where it is installed and one of its calls computes the workload."""

import ctypes
import logging
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_longlong, c_size_t, c_void_p

from tunefarm.core.dtypes import FLOAT16, FLOAT32
from tunefarm.core.errors import TunefarmError
from tunefarm.core.host.libraries import nvidia_libraries
from tunefarm.core.operators.contraction.workload import Contraction
from tunefarm.core.workload import Workload
from tunefarm.kernels.accessor import Accessor
from tunefarm.kernels.view import View, matrix_view
from tunefarm.runtime.cuda.gpu import Gpu
from tunefarm.runtime.cuda.program import Allocation

_TYPES = {FLOAT32: 0, FLOAT16: 2}
"""cudaDataType's numbers for those that it multiplies on every GPU."""
_SUM_IN_FLOAT32 = 68
_NO_FLOAT16_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
_WORKSPACE_BYTES = 32 << 20  # Given one, it allocates nothing while it is captured in a graph.


class Cublas:
    def __init__(self, library: ctypes.CDLL, gpu: Gpu, stream: int) -> None:
        self._library, self._handle, version = library, c_void_p(), c_int()
        self._call("cublasCreate_v2", ctypes.byref(self._handle))
        self._workspace = Allocation(gpu, _WORKSPACE_BYTES)
        self._call("cublasSetStream_v2", self._handle, c_void_p(stream))
        # Setting the stream forgets the workspace, so this comes second.
        self._call("cublasSetWorkspace_v2", self._handle, c_void_p(self._workspace.address), c_size_t(_WORKSPACE_BYTES))
        self._call("cublasSetMathMode", self._handle, _NO_FLOAT16_REDUCTION)
        self._call("cublasGetVersion_v2", self._handle, ctypes.byref(version))
        self.name = f"cuBLAS {version.value // 10_000}.{version.value // 100 % 100}"

    def bind(self, workload: Workload, addresses: Sequence[int]) -> Callable[[], None] | None:
        if (
            not isinstance(workload, Contraction)
            or workload.epilogue
            or workload.weights
            or workload.dtype not in _TYPES
            or workload.out_dtype not in (workload.dtype, FLOAT32)
        ):
            return None
        view = matrix_view(workload.simplified())
        # cuBLAS is column-major, so it computes the output's transpose: right' × left'.
        right, left = _matrix(view, view.right, "column", "depth"), _matrix(view, view.left, "depth", "row")
        out = _matrix(view, view.out, "column", "row")
        if not (right and left and out) or out[0] or max(*view.extents.values(), right[1], left[1], out[1]) >= 2**31:
            return None
        places = dict(zip(view.tensors, addresses, strict=True))

        # One product goes to the call that PyTorch makes for it, which need not choose the kernel of a batch of one.
        batch = (view.extents["batch"],) if view.extents["batch"] > 1 else ()

        def operand(tensor: Accessor, leading: int) -> tuple[object, ...]:
            stride = (c_longlong(tensor.strides["batch"].step),) if batch else ()
            return c_void_p(places[tensor.name]), _TYPES[tensor.dtype], leading, *stride

        sizes = (view.extents[axis] for axis in ("column", "row", "depth"))
        product = (ctypes.byref(c_float(1)), *operand(view.right, right[1]), *operand(view.left, left[1]))
        result = (ctypes.byref(c_float(0)), *operand(view.out, out[1]), *batch)
        arguments = (self._handle, right[0], left[0], *sizes, *product, *result, _SUM_IN_FLOAT32, _DEFAULT_ALGORITHM)
        return lambda: self._call("cublasGemmStridedBatchedEx" if batch else "cublasGemmEx", *arguments)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise TunefarmError(f"{name} failed with status {status}")


def find_cublas(gpu: Gpu, stream: int) -> Cublas | None:
    for library in nvidia_libraries("cublas"):
        try:
            return Cublas(library, gpu, stream)
        except TunefarmError as error:
            logging.getLogger(__name__).warning("a cuBLAS that is installed does not start on this GPU: %s", error)
    return None


def _matrix(view: View, tensor: Accessor, down: str, across: str) -> tuple[int, int] | None:
    """Whether the `down` × `across` matrix is stored transposed, and its leading dimension, if cuBLAS can take it."""
    if not all(stride.linear for stride in tensor.strides.values()):
        return None
    for transposed, (inner, outer) in enumerate(((down, across), (across, down))):
        size = view.extents[inner]
        leading = tensor.strides[outer].step if view.extents[outer] > 1 else size
        if (size == 1 or tensor.strides[inner].step == 1) and leading >= size:
            return transposed, leading
    return None
