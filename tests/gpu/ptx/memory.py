"""Global and shared memory, in units of two bytes, with the checks that a GPU does not make."""

import numpy as np

WARP = 32


class KernelError(Exception):
    """The kernel is faulty."""


class BadAccessError(KernelError):
    pass


class RaceError(KernelError):
    pass


def _check_alignment(addresses, size_bytes, space):
    if np.bitwise_or.reduce(addresses) % size_bytes:
        raise BadAccessError(f"a misaligned {size_bytes}-byte access to {space} memory")


def _start_of(buffers, low, high):
    for start, buffer in buffers.items():
        if start <= low and high <= start + buffer.nbytes:
            return start
    raise BadAccessError("an access outside every buffer in global memory")


class GlobalMemory:
    """A launch's view of numpy arrays, at their own addresses. No two threads may write one place."""

    def __init__(self, arrays):
        self._bytes = {array.ctypes.data: array.reshape(-1).view("u1") for array in arrays if array.size}
        self._buffers = {start: own[start % 2 :] for start, own in self._bytes.items()}
        self._buffers = {own.ctypes.data: own[: len(own) // 2 * 2].view("u2") for own in self._buffers.values()}
        self._writers = {}

    def load(self, addresses, size_bytes, threads):
        start, units = self._find(addresses, size_bytes)
        self._check_writers(start, units, threads)
        return self._buffers[start].take(units)

    def load_bytes(self, addresses, threads):
        """A buffer of bytes may start and end between two units."""
        start = _start_of(self._bytes, addresses.min(), addresses.max() + 1)
        if start in self._writers:
            self._check_writers(start, (addresses - start)[:, None] // 2, threads)
        return self._bytes[start][addresses - start]

    def store(self, addresses, values, threads):
        start, units = self._find(addresses, 2 * values.shape[1])
        if start not in self._writers:
            self._writers[start] = np.zeros(len(self._buffers[start]), "u4")
        self._check_writers(start, units, threads)
        self._buffers[start][units], self._writers[start][units] = values, threads[:, None] + 1
        self._check_writers(start, units, threads)

    def add(self, addresses, values):
        start, units = self._find(addresses, values.itemsize)
        np.add.at(self._buffers[start].view(values.dtype), units[:, 0] * 2 // values.itemsize, values)

    def _find(self, addresses, size_bytes):
        _check_alignment(addresses, size_bytes, "global")
        start = _start_of(self._buffers, addresses.min(), addresses.max() + size_bytes)
        return start, ((addresses - start) >> 1)[:, None] + np.arange(size_bytes // 2)

    def _check_writers(self, start, units, threads):
        if start not in self._writers:
            return
        writers = self._writers[start].take(units)
        if ((writers != 0) & (writers != threads[:, None] + 1)).any():
            raise RaceError("two threads use one place in global memory, and one of them writes")


class SharedMemory:
    """Several blocks' shared memory. Threads run in step here, so races are found from who touched what since when.

    An access is aligned to its size, so it is one row of each table when that is cut into rows of this size.
    """

    def __init__(self, blocks, threads, size_bytes):
        self._threads, self._size_bytes, self._stride_bytes = threads, size_bytes, -(-size_bytes // 16) * 16
        shape = blocks, self._stride_bytes // 2
        self._values, self._written, self._read = np.zeros(shape, "u2"), np.zeros(shape, bool), np.zeros(shape, bool)
        # Since the block's last barrier: the last writer, and the lowest and highest reader, or -1.
        self._writer, self._low, self._high = np.full((3, *shape), -1, "i4")
        self._written_at, self._read_at = np.zeros((2, *shape), "i4")
        self._now, self._warp_synced = 1, np.zeros(blocks * threads // WARP, "i4")
        # Readers are entered only once a thread writes what has been read, since most are cleared by a barrier first.
        self._loads = []

    def load(self, addresses, size_bytes, threads):
        at, units = self._find(addresses, size_bytes, threads), size_bytes // 2
        if not _rows(self._written, units).take(at, 0).all():
            raise BadAccessError("a read of shared memory that nothing has written")
        self._check(at, units, threads, self._writer, self._written_at, "read what another wrote")
        _rows(self._read, units)[at] = True
        self._loads.append((at, units, threads, self._now))
        return _rows(self._values, units).take(at, 0)

    def store(self, addresses, values, threads):
        at, units = self._find(addresses, 2 * values.shape[1], threads), values.shape[1]
        self._check(at, units, threads, self._writer, self._written_at, "overwrote what another wrote")
        if _rows(self._read, units).take(at, 0).any():
            self._enter_readers()
            for reader in (self._low, self._high):
                self._check(at, units, threads, reader, self._read_at, "overwrote what another read")
        _rows(self._values, units)[at], _rows(self._written, units)[at] = values, True
        _rows(self._writer, units)[at], _rows(self._written_at, units)[at] = threads[:, None], self._now
        if (_rows(self._writer, units).take(at, 0) != threads[:, None]).any():
            raise RaceError("in shared memory, a thread wrote where another did at once with no barrier between")

    def sync_blocks(self, blocks):
        if blocks.all():
            self._loads.clear()
        self._enter_readers()
        self._read[blocks] = False
        self._writer[blocks] = self._low[blocks] = self._high[blocks] = -1

    def sync_warps(self, warps):
        self._now += 1
        self._warp_synced[warps] = self._now

    def _find(self, addresses, size_bytes, threads):
        if addresses.view("u8").max() > self._size_bytes - size_bytes:  # A negative address becomes a huge one.
            raise BadAccessError("an access outside the block's shared memory")
        _check_alignment(addresses, size_bytes, "shared")
        return (addresses + threads // self._threads * self._stride_bytes) // size_bytes

    def _enter_readers(self):
        low, high = self._low.reshape(-1), self._high.reshape(-1)
        for rows, units, threads, now in self._loads:
            at, each = (units * rows[:, None] + np.arange(units)).ravel(), np.repeat(threads.astype("i4"), units)
            np.maximum.at(high, at, each)
            low[at] = np.where(low[at] < 0, each, low[at])
            np.minimum.at(low, at, each)
            self._read_at.reshape(-1)[at] = now
        self._loads.clear()

    def _check(self, at, units, threads, users, times, deed):
        other = _rows(users, units).take(at, 0)
        if other.max() < 0:
            return
        who, when = threads[:, None], _rows(times, units).take(at, 0)
        ordered = (other // WARP == who // WARP) & (when < self._warp_synced[who // WARP])
        if ((other >= 0) & (other != who) & ~ordered).any():
            raise RaceError(f"in shared memory, a thread {deed} with no barrier between")


def _rows(table, units):
    return table.reshape(-1, units)
