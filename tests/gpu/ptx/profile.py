"""Counts from a kernel's addresses. They say nothing about time."""

from collections import Counter

import numpy as np

_SECTOR_BYTES = 32


def _distinct_pairs(firsts, seconds):
    lowest, span = seconds.min(), np.ptp(seconds) + 1
    firsts, seconds = np.divmod(np.unique(firsts * span + (seconds - lowest)), span)
    return firsts, seconds + lowest


class Profile:
    def __init__(self):
        self.widths = {"load": Counter(), "store": Counter()}
        self.used_bytes, self.sector_bytes = Counter(), Counter()
        self.bank_conflicts = 0

    def global_access(self, kind, addresses, size_bytes, threads):
        def distinct(values):
            return len(_distinct_pairs(threads // 32, values)[0])

        self.widths[kind][size_bytes] += len(addresses)
        self.used_bytes[kind] += size_bytes * distinct(addresses)
        self.sector_bytes[kind] += _SECTOR_BYTES * distinct(addresses // _SECTOR_BYTES)

    def shared_access(self, addresses, size_bytes, threads):
        """A warp is served 128 bytes' worth of lanes at a time, and again for each further word in one bank."""
        words = (addresses // 4)[:, None] + np.arange(max(1, size_bytes // 4))
        phases = np.broadcast_to((threads // min(32, 128 // size_bytes))[:, None], words.shape)
        phase, word = _distinct_pairs(phases.ravel(), words.ravel())
        in_bank = np.zeros((phase.max() + 1, 32), int)
        np.add.at(in_bank, (phase, word % 32), 1)
        passes = in_bank.max(axis=1)
        self.bank_conflicts += int(np.maximum(passes - 1, 0).sum())

    def wide_share(self, kind):
        """Of the bytes moved, those in accesses of 8 bytes or more."""
        moved = {size: size * count for size, count in self.widths[kind].items()}
        return sum(size_bytes for size, size_bytes in moved.items() if size >= 8) / sum(moved.values())

    def sector_use(self, kind):
        return self.used_bytes[kind] / self.sector_bytes[kind]
