"""How a filter slides along each spatial axis, and the options that say so."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tunefarm.core.errors import InputError
from tunefarm.core.index import ceil_div

_MAX_STEP = 1 << 14
Steps = int | str | Sequence[int]
"""One number for all the axes, or one for each. As text, they are parted by commas."""


@dataclass(frozen=True)
class Window:
    """Output `i` reads the positions `i * stride + tap * dilation - before`. Those outside the input count as 0."""

    size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.before + self.size + self.after - self.reach) // self.stride + 1

    @property
    def padded_size(self) -> int:
        """How many positions lie from the first that is read to the last."""
        return (self.outputs - 1) * self.stride + self.reach

    @property
    def overhangs(self) -> bool:
        """Whether any output reads past the input's end."""
        return self.padded_size > self.before + self.size

    @property
    def interior(self) -> range:
        """The outputs that read no padding."""
        end = (self.before + self.size - self.reach) // self.stride + 1
        return range(ceil_div(self.before, self.stride), min(end, self.outputs))


def same_padding(window: Window) -> tuple[int, int]:
    """What gives one output for each stride of the input. An odd total has its larger half at the end."""
    whole = max(0, (ceil_div(window.size, window.stride) - 1) * window.stride + window.reach - window.size)
    return whole // 2, whole - whole // 2


def windows_of(
    sizes: Sequence[int], taps: Sequence[int], stride: Steps, padding: Steps, dilation: Steps
) -> tuple[Window, ...]:
    rank = len(sizes)
    steps = _numbers("stride", stride, 1, rank), _numbers("dilation", dilation, 1, rank)
    bare = list(map(Window, sizes, taps, *steps))
    if isinstance(padding, str) and padding.lower() in ("same", "valid"):
        pairs = [same_padding(one) if padding.lower() == "same" else (0, 0) for one in bare]
        padding = [pair[end] for end in (0, 1) for pair in pairs]
    pads = _numbers("padding", padding, 0, rank, 2 * rank)
    windows = tuple(map(Window, sizes, taps, *steps, pads[:rank], pads[-rank:]))
    for one in windows:
        if one.outputs < 1:
            raise InputError(
                f"the filter spans {one.reach} positions, and the padded input only "
                f"{one.before + one.size + one.after}; give a larger input, or more --padding"
            )
    return windows


def _numbers(name: str, given: Any, least: int, *counts: int) -> list[int]:
    parts = re.split(r"\s*[,x]\s*", given.strip()) if isinstance(given, str) else given
    texts = list(map(str, parts if isinstance(parts, Sequence) else [parts]))
    if not all(re.fullmatch("[0-9]{1,9}", one) and least <= int(one) <= _MAX_STEP for one in texts):
        words = ", or same" if name == "padding" else ""
        raise InputError(f"the {name} is {given!r:.80}; give whole numbers from {least} to {_MAX_STEP:,}{words}")
    if len(texts) not in (1, *counts):
        allowed = " or ".join(map(str, dict.fromkeys((1, *counts))))
        raise InputError(f"the {name} has {len(texts)} numbers; give {allowed}")
    return list(map(int, texts * counts[0] if len(texts) == 1 else texts))


def window_options(windows: Sequence[Window]) -> dict[str, int | str]:
    """Returns the stride, the padding and the dilation, each in its shortest spelling."""
    before, after = [one.before for one in windows], [one.after for one in windows]
    lists = {
        "stride": [one.stride for one in windows],
        "padding": before if before == after else before + after,
        "dilation": [one.dilation for one in windows],
    }
    return {name: own[0] if len(set(own)) == 1 else ",".join(map(str, own)) for name, own in lists.items()}
