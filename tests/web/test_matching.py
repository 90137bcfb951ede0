import pytest

from tests.support.kernels import made_up_target
from tunefarm.core.target import Problem
from tunefarm.formats.workload_words import read_remote_line
from tunefarm_tracker.web.matching import Match, label_for, ranked

TARGET = made_up_target()
SQUARE, HALF, WIDE, TALL = "matmul 64 64 64", "bmm 1 64 64 64 --dtype float16", "matmul 64 128 64", "matmul 128 64 64"
RANGE, INT4 = "matmul 1..100 64 64 --constant b", "matmul 1 128 64 --weights int4 --group 32"
TRANSPOSED, BATCHED, SOFTMAX = "einsum 'mk,nk->mn' m=640 n=8 k=8", "bmm 64 128 64 64", "softmax 64 128"
WORDS = {
    Problem(read_remote_line(words), TARGET).key: words
    for words in (SQUARE, HALF, WIDE, TALL, RANGE, INT4, TRANSPOSED, BATCHED, SOFTMAX)
}
LABELS = {key: label_for(read_remote_line(words), TARGET.name, "cpu") for key, words in WORDS.items()}


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        (SQUARE, [SQUARE, HALF, RANGE]),
        ("bmm 1 64 64 64", [SQUARE, HALF, RANGE]),
        ("MATMUL 64x64x64", [SQUARE, HALF, RANGE]),
        ("einsum 'ik,kj->ij' i=64 j=64 k=64 --target cpu", [SQUARE, HALF, RANGE]),
        ("matmul 64 64 64 --dtype float32", [SQUARE]),
        ("matmul 64 64 64 --dtype=float16", [HALF]),
        ("matmul 64 64 64 float16", [HALF]),
        ("matmul 64 64 64 v100", []),
        (WIDE, [WIDE]),
        ("matmul 64 64 128", []),
        ("128 64 64", [BATCHED, TALL]),
        ("64 64 64", [HALF, SQUARE, BATCHED]),
        ("matmul 77 64 64 --constant b", [RANGE]),
        ("matmul 2..50 64 64 --constant b", [RANGE]),
        ("matmul 101 64 64 --constant b", []),
        ("range", [RANGE]),
        ("--group 32 int4", [INT4]),
        ("--group 128", []),
        ("t4", []),
        ("soft", [SOFTMAX]),
        ("m=64", []),
        ("640 8", [TRANSPOSED]),
        ("softmax 128 64", []),
        ("it's \0 matmul -1 99999999999999999999999 job.toml", []),
    ],
)
def test_a_search_finds_the_workload_first_and_keeps_the_order_of_sizes(asked, found):
    assert [WORDS[key] for key in ranked(asked, LABELS, [TARGET])] == found


def test_a_range_is_said_to_hold_a_workload_only_if_it_would_serve_it():
    assert list(ranked("matmul 77 64 64 --constant b", LABELS, [TARGET]).values()) == [Match.RANGE]
    assert list(ranked("matmul 77 64 64", LABELS, [TARGET]).values()) == [Match.RANGE_OF_OTHER_OPTIONS]
