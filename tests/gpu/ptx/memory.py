"""Global and shared memory, in units of two bytes, with the checks that a GPU does not make."""

import numpy as np

WARP = 32


class KernelError(Exception):
    """The kernel is faulty."""


class BadAccessError(KernelError):
    pass


class RaceError(KernelError):
    pass


def _units(addresses, size_bytes, space):
    if (addresses % size_bytes).any():
        raise BadAccessError(f"a misaligned {size_bytes}-byte access to {space} memory")
    return (addresses // 2)[:, None] + np.arange(size_bytes // 2)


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
        return self._buffers[start][units]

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
        units = _units(addresses, size_bytes, "global")
        start = _start_of(self._buffers, addresses.min(), addresses.max() + size_bytes)
        return start, units - start // 2

    def _check_writers(self, start, units, threads):
        writers = self._writers[start][units] if start in self._writers else np.zeros(1)
        if ((writers != 0) & (writers != threads[:, None] + 1)).any():
            raise RaceError("two threads use one place in global memory, and one of them writes")


class SharedMemory:
    """Several blocks' shared memory. Threads run in step here, so races are found from who touched what since when."""

    def __init__(self, blocks, threads, size_bytes):
        self._threads, self._size_bytes, shape = threads, size_bytes, (blocks, size_bytes // 2)
        self._values, self._written = np.zeros(shape, "u2"), np.zeros(shape, bool)
        # Since the block's last barrier: the last writer, and the lowest and highest reader, or -1.
        self._users, self._times = np.full((3, *shape), -1, "i4"), np.zeros((2, *shape), "i4")
        self._now, self._warp_synced = 1, np.zeros(blocks * threads // WARP, "i4")

    def load(self, addresses, size_bytes, threads):
        at, who = self._find(addresses, size_bytes, threads), threads[:, None]
        if not self._written.flat[at].all():
            raise BadAccessError("a read of shared memory that nothing has written")
        self._check(at, who, 0, "read what another wrote")
        low, high, each = self._users[1].reshape(-1), self._users[2].reshape(-1), np.repeat(threads, at.shape[1])
        np.maximum.at(high, at.ravel(), each.astype("i4"))
        low[at] = np.where(low[at] < 0, high[at], low[at])
        np.minimum.at(low, at.ravel(), each.astype("i4"))
        self._times[1].flat[at] = self._now
        return self._values.flat[at]

    def store(self, addresses, values, threads):
        at, who = self._find(addresses, 2 * values.shape[1], threads), threads[:, None]
        for role, deed in enumerate(("overwrote what another wrote", *["overwrote what another read"] * 2)):
            self._check(at, who, role, deed)
        self._values.reshape(-1)[at], self._written.flat[at] = values, True
        self._users[0].reshape(-1)[at], self._times[0].flat[at] = who, self._now
        self._check(at, who, 0, "wrote where another did at once")

    def sync_blocks(self, blocks):
        self._users[:, blocks] = -1

    def sync_warps(self, warps):
        self._now += 1
        self._warp_synced[warps] = self._now

    def _find(self, addresses, size_bytes, threads):
        if addresses.min() < 0 or addresses.max() + size_bytes > self._size_bytes:
            raise BadAccessError("an access outside the block's shared memory")
        return _units(addresses, size_bytes, "shared") + (threads // self._threads * (self._size_bytes // 2))[:, None]

    def _check(self, at, who, role, deed):
        other, when = self._users[role].flat[at], self._times[min(role, 1)].flat[at]
        ordered = (other // WARP == who // WARP) & (when < self._warp_synced[who // WARP])
        if ((other >= 0) & (other != who) & ~ordered).any():
            raise RaceError(f"in shared memory, a thread {deed} with no barrier between")
