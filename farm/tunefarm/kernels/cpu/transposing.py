"""Transposes a square of vectors in registers."""

from tunefarm.kernels.cpu.vectors import Vectors
from tunefarm.kernels.text import block


def transposer(vectors: Vectors) -> str:
    """The name of a function that transposes an array of as many vectors as each has lanes."""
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


def lane_totals(vectors: Vectors) -> str:
    """Each round adds neighbours from two vectors. The first two stay within 16 bytes, where shuffles are cheap."""
    lanes, vector = vectors.isa.lanes, vectors.type(vectors.isa.lanes)
    names, body = [f"v[{number}]" for number in range(lanes)], []
    for turn in range(lanes.bit_length() - 1):
        if turn < 2:
            evens, gap = [at // 4 * 4 + at % 2 * 2 + at % 4 // 2 * lanes for at in range(lanes)], 1
        else:
            evens, gap = [at // 4 * 8 + at % 4 for at in range(lanes)], 4
        pairs, names = list(zip(names[::2], names[1::2], strict=True)), []
        for number, pair in enumerate(pairs):
            halves = (vectors.shuffle(lanes, *pair, [at + odd for at in evens]) for odd in (0, gap))
            names.append(f"sum{turn}_{number}")
            body.append(f"const {vector} {names[-1]} = {' + '.join(halves)};")
    comment = "Lane i of the result is the total of vector i."
    return vectors.inline(vector, "lane_totals", f"const {vector} *v", [*body, f"return {names[0]};"], comment)
