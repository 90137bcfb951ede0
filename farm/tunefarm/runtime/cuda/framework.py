"""What a call needs from the framework that its tensors belong to: their memory, a stream, and an allocator."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.workload import Argument
from tunefarm.runtime.cuda import dlpack
from tunefarm.runtime.cuda.gpu import Gpu
from tunefarm.runtime.cuda.program import Allocation, StreamAllocation
from tunefarm.runtime.signature import Packed


class Framework:
    """One kernel's tensors on one GPU, whose context must be current. This class knows DLPack and nothing else.

    A method that takes `held` adds to it whatever must live until the call's last launch is queued.
    """

    def __init__(self, gpu: Gpu, arguments: Sequence[Argument], alignments: Sequence[int]) -> None:
        self._gpu, self._arguments, self._alignments = gpu, arguments, alignments

    def current_stream(self) -> int:
        return 0

    def switched_to(self, stream: int) -> contextlib.AbstractContextManager[object]:
        """Is entered around a call on a stream that the caller has named, and that is not the current one."""
        return contextlib.nullcontext()

    def address(self, place: int, value: Any, stream: int, held: list[object]) -> int:
        """Where an argument's tensor lies, once it has passed every check."""
        argument, alignment = self._arguments[place], self._alignments[place]
        return dlpack.address_of(value, argument, alignment, self._gpu.ordinal, stream, held)

    @contextlib.contextmanager
    def in_pack_order(self, constant: Argument, value: Any, stream: int) -> Iterator[int]:
        """The address of a constant's values, in the order in which the packing reads them."""
        if (order := constant.pack_order or ()) != tuple(sorted(order)):
            raise InputError(
                f"only PyTorch's and CuPy's tensors can be transposed here; pack {constant.name} from numpy"
            )
        held: list[object] = []
        yield dlpack.address_of(value, constant, constant.item_bytes, self._gpu.ordinal, stream, held)

    def new_output(self, place: int, shape: tuple[int, ...]) -> Any:
        raise InputError("only PyTorch's and CuPy's tensors can be made here; pass one for the result as out=")

    def scratch(self, size_bytes: int, stream: int, held: list[object]) -> int:
        """Memory for one call alone. Once it is dropped, only later work on the same stream can be given it."""
        held.append(allocation := StreamAllocation(self._gpu, size_bytes, stream))
        return allocation.address

    def allocate(self, size_bytes: int) -> tuple[int, object]:
        """The address and the owner of memory that outlasts the call."""
        allocation = Allocation(self._gpu, size_bytes)
        return allocation.address, allocation

    def note_use(self, packed: Packed, stream: int) -> None:
        """Is told when a packed constant is first read on the current stream."""
