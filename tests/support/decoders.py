"""Random products with narrow weights, and random attentions as decoders have them."""

import numpy as np

import tunefarm

WEIGHTS = ("float16", "bfloat16", "int8", "int4")
GROUPS = (16, 32, 48, 64, 128, None)
"""None stands for one group of the whole sum, whose length may then be any."""
GROUPINGS = ((1, 1), (4, 4), (4, 2), (9, 3), (8, 2), (7, 1), (16, 2))
"""Query heads and KV heads."""


def random_narrow_product(rng, weights, group, rows, **options):
    depth = group * rng.choice((1, 2, 3, 5)) if group else rng.choice((1, 7, 40, 100, 131, 256))
    own = {"dtype": rng.choice(("float32", "float16", "bfloat16")), "threads": rng.choice((1, 1, 2, 3))}
    own |= {"epilogue": rng.choice(((), (), "bias", "silu", "gate", "bias,gelu,residual"))}
    own |= {"out_dtype": rng.choice((None, None, "float32"))}
    own |= {"group": group or depth} if weights.startswith("int") else {}
    columns = rng.choice((1, 17, 32, 48, 64, 100, 136))
    return tunefarm.matmul(rows, columns, depth, weights=weights, **own | options).simplified()


def random_decoder_attention(rng, grouping, queries, keys, **options):
    own = {"dtype": rng.choice(("float32", "float16", "bfloat16")), "threads": rng.choice((1, 1, 2, 3))}
    own |= rng.choice(({}, {}, {"mask": True}, {"mask_per_head": True}, {"mask": True, "mask_dtype": "float32"}))
    own |= rng.choice(({}, {"causal": True}, {"causal_lower_right": True}, {"causal_lower_right": True}))
    own |= {"layout": rng.choice(("bhsd", "bhsd", "bshd")), "kv_heads": grouping[1], "keys": keys}
    depth = rng.choice((5, 16, 40, 64, 64, 80, 128, 256))
    return tunefarm.attention(rng.choice((1, 1, 2)), grouping[0], queries, depth, **own | options).simplified()


def in_a_cache(source, workload, inputs, sizes):
    """The inputs and the sizes, with room for more keys, which are NaN, if the kernel takes a cache's capacity."""
    dispatch = source.entrypoint.dispatch
    if not (dispatch and dispatch.max_capacity):
        return list(inputs), sizes
    spare = sizes[-1] % 3 * 2
    padding = [(0, spare if letter == "s" else 0) for letter in workload.layout]
    caches = [np.pad(one, padding, constant_values=np.nan) for one in inputs[1:3]]
    return [inputs[0], *caches, *inputs[3:]], (*sizes, sizes[-1] + spare)
