"""The usual call, on plain PyTorch tensors and the current stream. It must cost less than a short kernel runs."""

import sys
from collections.abc import Sequence
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.schedule import Entrypoint
from tunefarm.runtime.cuda.launcher import Launcher
from tunefarm.runtime.signature import Packed, Signature
from tunefarm.runtime.sizing import Sizing
from tunefarm.runtime.torch_tensors import DirectTensors


class TorchCall:
    """Whatever is unusual is left to its owner, the general call, which takes it or names the fault."""

    def __init__(
        self, owner: object, signature: Signature, entrypoint: Entrypoint, launcher: Launcher, sizing: Sizing | None
    ) -> None:
        self._owner, self._gpu, self._signature, self._launch = owner, launcher.gpu.ordinal, signature, launcher.launch
        torch, direct = sys.modules["torch"], [DirectTensors(one, self._gpu) for one in signature.arguments]
        self._tensor, self._current_stream = torch.Tensor, torch._C._cuda_getCurrentRawStream
        self._is_transformed = torch._C._are_functorch_transforms_active
        self._note_written = torch._C._increment_version
        self._given = [
            (place, None if place == signature.constant else direct[place].address, entrypoint.alignments[place])
            for place in signature.given
        ]
        self._outputs = [(place, direct[place].empty_like) for place in signature.outputs]
        self._workspace_bytes, self._workspace_at = entrypoint.workspace_bytes, entrypoint.workspace_at
        self._sizing = sizing

    def attempt(self, inputs: Sequence[Any], out: Any, stream: int | None) -> Any:
        """The call's result, or None if nothing has been queued."""
        signature, current = self._signature, self._current_stream(self._gpu)
        if (stream is not None and stream != current) or self._is_transformed():
            return None
        outs = () if out is None else signature.listed(out)
        addresses, example = signature.scalars.copy(), None
        given, shapes, workspace_bytes = (*inputs, *outs) if outs else inputs, signature.shapes, self._workspace_bytes
        if self._sizing:
            try:
                given, sizes, shapes = self._sizing.read_in_place(given)
            except InputError:
                return None
            addresses += sizes
            workspace_bytes = workspace_bytes and self._workspace_at(sizes)
        for number, value in enumerate(given):
            place, address_of, alignment = self._given[number]
            if address_of:
                address = addresses[place] = address_of(example := value)
                if not address or address % alignment:
                    return None
            elif type(value) is Packed and value.owner is self._owner and current in value.streams:
                addresses[place] = value.address
            else:
                return None
        if example is None:
            return None
        if workspace_bytes:  # Once it is dropped, the allocator gives it only to later work on this stream.
            workspace = example.new_empty(-(-workspace_bytes // example.itemsize))
            if type(workspace) is not self._tensor:  # As under a FakeTensorMode.
                return None
            addresses.append(workspace.data_ptr())
        made = []
        if out is None:
            for place, empty_like in self._outputs:
                made.append(output := empty_like(example, shapes[place]))
                if type(output) is not self._tensor:
                    return None
                addresses[place] = output.data_ptr()
        written = (*outs, *map(inputs.__getitem__, signature.updated)) if signature.updated else outs
        if written:  # A new output overlaps nothing.
            signature.check_apart(addresses, shapes if self._sizing else ())
        self._launch(addresses, current)
        if written:
            self._note_written(written)
        return signature.result(inputs, made or outs)
