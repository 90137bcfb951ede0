"""Calls a CUDA kernel on arrays that lie on the host, by copying the inputs to the GPU and the results back."""

from collections.abc import Sequence
from typing import Any

from tunefarm.runtime import torch_tensors
from tunefarm.runtime.cuda.call import GpuCall
from tunefarm.runtime.cuda.program import Allocation
from tunefarm.runtime.host_call import HostParameter, example_in, like, with_shape
from tunefarm.runtime.loader import Call
from tunefarm.runtime.signature import Packed, packed_for


class CopyingCall(Call):
    def __init__(self, on_gpu: GpuCall) -> None:
        self._on_gpu = on_gpu

    def pack(self, value: Any, out: Packed | None = None) -> Packed:
        return self._on_gpu.pack(value, out)

    def call(self, inputs: Sequence[Any], out: Any, _: int | None) -> Any:
        gpu, signature = self._on_gpu.gpu, self._on_gpu.signature
        arguments, addresses, copies = signature.arguments, signature.scalars.copy(), {}
        example = example_in(inputs if inputs or out is None else signature.listed(out))
        given = [*inputs, *(() if out is None else signature.listed(out))]
        ranged = self._on_gpu.entrypoint.dispatch
        sizes, shapes = self._on_gpu.sizes_of(list(map(with_shape, given)) if ranged else given)
        made = (HostParameter(arguments[place]).empty_like(example, shapes[place]) for place in signature.outputs)
        for place, value in zip(signature.inputs, inputs, strict=True):
            if torch_tensors.is_tensor(value):  # Before an output is made in its likeness.
                torch_tensors.check_plain(value, arguments[place].name)
        outs = list(made if out is None else signature.listed(out))
        with gpu:
            for place, value in zip(signature.given, (*inputs, *outs), strict=True):
                if place == signature.constant:
                    addresses[place] = (_packed := packed_for(self._on_gpu, value)).address
                    continue
                array = HostParameter(arguments[place]).array(value)
                copies[place] = array, (allocation := Allocation(gpu, array.nbytes))
                addresses[place] = allocation.address
                if arguments[place].role != "out":
                    allocation.upload(array)
            workspace = Allocation(gpu, self._on_gpu.entrypoint.workspace_at(sizes))
            self._on_gpu.launcher.launch([*addresses, *sizes, workspace.address], 0)
            for place, (array, allocation) in copies.items():
                if arguments[place].role != "in":
                    allocation.download(array)
        signature.note_written(inputs, outs)
        return signature.result(inputs, [like(example, one) for one in outs] if out is None else outs)
