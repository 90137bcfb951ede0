"""Transposes a square of vectors in registers."""

from tunefarm.kernels.cpu.vectors import Vectors
from tunefarm.kernels.text import block


def transposer(vectors: Vectors) -> str:
    """The name of a function that turns an array of as many vectors as each has lanes."""
    lanes = vectors.isa.lanes
    half, vector, unroll = lanes // 2, vectors.type(lanes), f"#pragma GCC unroll {lanes}"
    low = [lane // 2 + lane % 2 * lanes for lane in range(lanes)]
    mix = [
        f"mixed[2 * l] = {vectors.shuffle(lanes, 'v[l]', f'v[l + {half}]', low)};",
        f"mixed[2 * l + 1] = {vectors.shuffle(lanes, 'v[l]', f'v[l + {half}]', [lane + half for lane in low])};",
    ]
    once = [f"{vector} mixed[{lanes}];", unroll, *block(f"for (int l = 0; l < {half}; l++)", mix)]
    once += [unroll, f"for (int l = 0; l < {lanes}; l++) v[l] = mixed[l];"]
    body = [unroll, *block(f"for (int round = 0; round < {lanes.bit_length() - 1}; round++)", once)]
    comment = "Interleaving the two halves log2(n) times transposes an n x n square."
    return vectors.inline("__attribute__((always_inline)) void", "transpose", f"{vector} *v", body, comment)
