"""The workloads that the check verifies, and those that it times."""

from collections.abc import Sequence

from tunefarm.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, STORAGE
from tunefarm.core.operators.attention.workload import attention
from tunefarm.core.operators.contraction.workload import bmm, einsum, matmul
from tunefarm.core.operators.convolution.workload import conv1d, conv2d
from tunefarm.core.operators.rotary.workload import rotary
from tunefarm.core.operators.rows.workload import layernorm, rmsnorm, softmax
from tunefarm.core.workload import Workload

PRODUCTS = (
    (16, 384, 384, 64),
    (16, 384, 64, 384),
    (1, 384, 1024, 1024),
    (1, 384, 4096, 1024),
    (1, 128, 768, 3072),
    (12, 128, 128, 64),
    (1, 8, 768, 768),
    (3, 197, 197, 64),
)


def verified_workloads() -> list[Workload]:
    """Each is small, and ragged where it can be."""
    fixed = (
        workload
        for dtype in STORAGE
        for workload in (
            *_verified_in(dtype),
            *_verified_weights(dtype),
            *_verified_decoding(dtype),
            *_verified_convolutions(dtype),
        )
    )
    return [*fixed, *_verified_ranges()]


def _verified_ranges() -> list[Workload]:
    return [
        matmul(range(1, 301), 136, 200, epilogue="bias", constant="b", dtype=FLOAT16),
        matmul(range(1, 17), 136, 512, weights="int4", group=128, dtype=FLOAT16),
        matmul(range(1, 301), 136, 192, weights="int4", group=32, epilogue="gate", dtype=BFLOAT16),
        bmm(range(1, 4), range(1, 71), 49, 49),
        attention(range(1, 3), 2, range(1, 141), 64, mask=True, causal=True, layout="bshd", dtype=FLOAT16),
        attention(
            range(1, 3), 8, range(1, 5), 64, keys=range(1, 301), kv_heads=2, causal_lower_right=True, dtype=FLOAT16
        ),
        conv2d(range(1, 6), 24, 14, 14, 40, 3, 3, padding=1, layout="nhwc", constant="b", dtype=FLOAT16),
        rotary(range(1, 38), 9, 64, dtype=BFLOAT16),
        layernorm(range(1, 38), 768, residual=True, dtype=FLOAT16),
    ]


def _verified_weights(dtype: object) -> list[Workload]:
    """Few rows are streamed, and many tiled."""
    return [
        matmul(1, 1000, 4096, weights="int4", group=128, epilogue="bias", dtype=dtype),
        matmul(13, 136, 1200, weights="int4", group=48, epilogue="silu,gate", dtype=dtype),
        matmul(1000, 1000, 320, weights="int4", group=64, dtype=dtype),
        matmul(5, 100, 1001, weights="int8", group=1001, dtype=dtype),
        matmul(1000, 1000, 320, weights="int8", group=32, dtype=dtype),
        matmul(3, 200, 1024, weights=BFLOAT16 if dtype is FLOAT16 else FLOAT16, dtype=dtype),
    ]


def _verified_decoding(dtype: object) -> list[Workload]:
    return [
        attention(1, 9, 1, 64, keys=1000, kv_heads=3, mask=True, dtype=dtype),
        attention(2, 8, 3, 128, keys=333, kv_heads=2, mask_per_head=True, layout="bshd", dtype=dtype),
        attention(1, 8, 1, 256, keys=500, kv_heads=1, dtype=dtype),
        attention(1, 4, 150, 64, keys=301, kv_heads=2, causal_lower_right=True, dtype=dtype),
        rotary(37, 3, 44, dtype=dtype),
    ]


def _verified_convolutions(dtype: object) -> list[Workload]:
    return [
        conv2d(2, 32, 15, 13, 72, 3, 3, padding=1, layout="nhwc", epilogue="bias,residual,relu", dtype=dtype),
        conv2d(1, 6, 37, 40, 24, 7, 5, stride=2, padding=(3, 1), groups=2, constant="b", dtype=dtype),
        conv2d(2, 40, 15, 13, 40, 3, 3, padding=1, groups=40, layout="nhwc", constant="b", dtype=dtype),
        conv1d(2, 19, 200, 19, 5, dilation=2, padding="same", groups=19, epilogue="bias,silu", dtype=dtype),
    ]


def _verified_in(dtype: object) -> list[Workload]:
    return [
        einsum("mk,nk->mn", m=17, n=33, k=65, epilogue="bias,gelu", dtype=dtype),
        bmm(3, 136, 200, 264, dtype=dtype),
        einsum("km,kn->mn", m=264, n=136, k=520, epilogue="scale=0.125,residual", dtype=dtype),
        einsum("km,nk->nm", m=30, n=16, k=16, epilogue="gelu_tanh", dtype=dtype),
        einsum("bmhk,bnhk->bhmn", b=2, h=3, m=70, n=72, k=40, dtype=dtype),
        einsum("mk,nk->mn", m=70, n=136, k=200, epilogue="bias", constant="b", dtype=dtype),
        matmul(37, 96, 72, epilogue="silu", dtype=dtype),
        # Few rows, odd sizes, and a batch of tiny matrices.
        matmul(1, 1000, 4096, epilogue="relu", dtype=dtype),
        matmul(5, 768, 1024, epilogue="bias", constant="b", dtype=dtype),
        einsum("mk,nk->mn", m=16, n=520, k=2048, dtype=dtype),
        bmm(3, 197, 197, 64, dtype=dtype),
        bmm(3, 197, 64, 197, dtype=dtype),
        bmm(301, 8, 8, 8, dtype=dtype),
        bmm(77, 3, 5, 7, dtype=dtype),
        attention(1, 2, 70, 32, dtype=dtype),
        attention(1, 2, 133, 40, causal=True, dtype=dtype),
        attention(2, 3, 200, 64, mask=True, layout="bshd", dtype=dtype),
        attention(1, 2, 197, 80, dtype=dtype),
        attention(1, 2, 300, 128, causal=True, dtype=dtype),
        attention(1, 2, 150, 256, causal=True, dtype=dtype),
        attention(1, 4, 1, 128, keys=1000, dtype=dtype),
        softmax(37, 1000, dtype=dtype),
        layernorm(37, 768, residual=True, dtype=dtype),
        rmsnorm(37, 576, residual=True, dtype=dtype),
    ]


def timed_products(shapes: Sequence[Sequence[int]]) -> list[Workload]:
    """Takes each B, M, N, K with float16 inputs and with float32 ones, and the first two with a float16 output too."""
    return [
        *(bmm(*shape, dtype=FLOAT16, out_dtype=FLOAT32) for shape in shapes),
        *(bmm(*shape, dtype=FLOAT16) for shape in shapes[:2]),
        *(bmm(*shape) for shape in shapes),
    ]


def timed_workloads() -> list[Workload]:
    """These are shapes of BERT, of ViT, of ResNet and of decoders."""
    return [
        attention(1, 16, 384, 64, dtype=FLOAT16),
        attention(1, 16, 1024, 32, dtype=FLOAT16),
        attention(1, 16, 1024, 80, dtype=FLOAT16),
        *(attention(1, 1024 // depth, 2048, depth, causal=True, dtype=FLOAT16) for depth in (64, 128, 256)),
        attention(1, 32, 1, 128, keys=2048, dtype=FLOAT16),
        attention(1, 32, 1, 128, keys=4096, kv_heads=8, dtype=FLOAT16),
        attention(1, 9, 1, 64, keys=4096, kv_heads=3, dtype=BFLOAT16),
        matmul(2048, 2048, 2048, dtype=FLOAT16),
        *(matmul(rows, 4096, 4096, constant="b", dtype=FLOAT16) for rows in (1, 16)),
        *(matmul(rows, 4096, 4096, weights="int4", group=128, dtype=FLOAT16) for rows in (1, 16, 2048)),
        matmul(1, 4096, 4096, weights="int8", group=128, dtype=FLOAT16),
        *(matmul(rows, 4096, 4096, constant="b", dtype=BFLOAT16) for rows in (1, 16)),
        matmul(1, 4096, 4096, weights="int4", group=128, dtype=BFLOAT16),
        conv2d(32, 128, 28, 28, 128, 3, 3, padding=1, layout="nhwc", constant="b", dtype=FLOAT16),
        bmm(8192, 8, 8, 8, dtype=FLOAT16),
        einsum("bhmk,bhkn->bmhn", b=1, h=16, m=384, n=384, k=64, dtype=FLOAT16, out_dtype=FLOAT32),
        *timed_products(PRODUCTS),
    ]
