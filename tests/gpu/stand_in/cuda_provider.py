"""Makes ONNX Runtime's CPU provider stand in for its CUDA provider, for one library of operators.

The library is given a copy of the real interface, in which the provider has a stream, and each tensor that the library
asks for is memory of the stand-in driver's.
"""

import ctypes
import subprocess
from ctypes import CFUNCTYPE, c_char_p, c_int, c_size_t, c_uint32, c_void_p

import numpy as np
import onnxruntime

from tests.gpu.stand_in.driver import DRIVER
from tests.gpu.stand_in.streams import new_stream
from tests.support.programs import need

_ADD_OPERATOR, _DATA, _ELEMENT_TYPE, _COUNT, _SHAPE, _RELEASE_SHAPE, _STREAM, _FUNCTIONS = (
    27,
    51,
    60,
    64,
    65,
    99,
    193,
    275,
)
_PROVIDER, _INPUTS, _INPUT_MEMORY = 3, 5, 12
_ITEM_BYTES = {1: 4, 2: 1, 7: 8, 10: 2, 16: 2}
_Two = CFUNCTYPE(c_void_p, c_void_p, c_void_p)
_SHIM = "void *(*hook)(void *, void *); void *RegisterCustomOps(void *a, void *b) { return hook(a, b); }"
_ALIVE = []


def _address(kind, function):
    _ALIVE.append(callback := kind(function))
    return ctypes.cast(callback, c_void_p).value


class CudaProvider:
    def __init__(self, folder):
        self.stream, self.declared, self._lent = new_stream(), [], set()
        self._library = ctypes.CDLL(str(folder / "libtunefarm_ops.so"))
        shim = folder / "shim.so"
        subprocess.run([need("gcc"), "-shared", "-fPIC", "-xc", "-", "-o", shim], input=_SHIM, text=True, check=True)
        _ALIVE.extend((self, loaded := ctypes.CDLL(str(shim))))
        c_void_p.in_dll(loaded, "hook").value = _address(_Two, self._register)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.register_custom_ops_library(str(shim))
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", options, enable_fallback=0)

    def _register(self, options, base):
        table = CFUNCTYPE(c_void_p, c_uint32)(c_void_p.from_address(base).value)(17)
        self._real = list((c_void_p * _FUNCTIONS).from_address(table))
        self._table = (c_void_p * _FUNCTIONS)(*self._real)
        for place, function in ((_ADD_OPERATOR, self._add), (_DATA, self._data), (_STREAM, self._give_stream)):
            self._table[place] = _address(_Two, function)
        self._base = (c_void_p * 2)(_address(CFUNCTYPE(c_void_p, c_uint32), lambda _: ctypes.addressof(self._table)))
        return _Two(("RegisterCustomOps", self._library))(options, self._base)

    def _add(self, domain, operator):
        """Notes each one's provider and where it wants its last input, and then moves it to the CPU."""
        fields = (c_void_p * 13).from_address(operator)
        last = CFUNCTYPE(c_size_t, c_void_p)(fields[_INPUTS])(operator) - 1
        memory = CFUNCTYPE(c_int, c_void_p, c_size_t)(fields[_INPUT_MEMORY])(operator, last)
        self.declared.append((CFUNCTYPE(c_char_p, c_void_p)(fields[_PROVIDER])(operator).decode(), memory))
        fields[_PROVIDER] = _address(CFUNCTYPE(c_void_p, c_void_p), lambda _: None)
        return _Two(self._real[_ADD_OPERATOR])(domain, operator)

    def _give_stream(self, _, out):
        c_void_p.from_address(out).value = self.stream

    def _data(self, value, out):
        shape, count, kind = c_void_p(), c_size_t(), c_int()
        _Two(self._real[_SHAPE])(value, ctypes.byref(shape))
        _Two(self._real[_COUNT])(shape, ctypes.byref(count))
        _Two(self._real[_ELEMENT_TYPE])(shape, ctypes.byref(kind))
        CFUNCTYPE(None, c_void_p)(self._real[_RELEASE_SHAPE])(shape)
        status = _Two(self._real[_DATA])(value, out)
        if size := count.value * _ITEM_BYTES[kind.value]:
            self._lend(c_void_p.from_address(out).value, size)
        return status

    def _lend(self, address, size):
        for start in [one for one in self._lent if one < address + size and address < one + DRIVER.memory[one].nbytes]:
            self._lent.remove(start)
            del DRIVER.memory[start]
        self._lent.add(address)
        DRIVER.memory[address] = np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)

    def close(self):
        self.session = None
        for start in self._lent:
            del DRIVER.memory[start]
