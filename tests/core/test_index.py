"""Index expressions against Python's own integers."""

import itertools
import operator
import random

import pytest

from tunefarm.core.index import Variable, bounds, ceil_div, divisor_of, less, minimum, round_up, substitute

X, Y, N = Variable("x", 0, 24, multiple=4), Variable("y", 0, 3), Variable("n", 1, 9)
POINTS = [
    dict(zip("xyn", values, strict=True)) for values in itertools.product(range(0, 25, 4), range(4), range(1, 10))
]


def random_expression(rng, depth):
    """An expression that is never negative, and the same as a function of plain numbers."""
    if not depth:
        leaf = rng.choice([X, Y, N, 0, 1, 2, 4, 6, 8, 32])
        return leaf, (lambda point: leaf) if isinstance(leaf, int) else operator.itemgetter(leaf.name)
    (left, of_left), (right, of_right) = (random_expression(rng, rng.randrange(depth)) for _ in range(2))
    build, compute = rng.choice(
        [
            *((one, one) for one in (operator.add, operator.add, operator.mul)),
            *((one, one) for one in (lambda a, b: a // (b + 1), lambda a, b: a % (b + 1), lambda a, _: a // 4)),
            *(
                (one, one)
                for one in (lambda a, _: a % 8, lambda a, b: (a * 8 - a % 8 + b) // 8, lambda a, _: 7 - a % 8)
            ),
            (minimum, min),
            (lambda a, b: round_up(a, b + 1), lambda a, b: -(-a // (b + 1)) * (b + 1)),
        ]
    )
    return build(left, right), lambda point: compute(of_left(point), of_right(point))


@pytest.mark.parametrize("seed", range(20))
def test_folding_printing_bounds_and_divisors_agree_with_plain_integers(seed):
    rng = random.Random(seed)
    for _ in range(25):
        index, compute = random_expression(rng, 4)
        (low, high), divisor = bounds(index), divisor_of(index)
        printed = compile(str(index).replace("/", "//"), "index", "eval")
        for point in rng.sample(POINTS, 20):
            value = compute(point)
            assert substitute(index, point) == eval(printed, {"minimum": min, **point}) == value, (str(index), point)
            assert low <= value <= high, str(index)
            assert value % divisor == 0 if divisor else value == 0, str(index)


@pytest.mark.parametrize(
    ("index", "text"),
    [
        (X * 1 + 0 * Y + 2 + 3, "x + 5"),
        (X % 4, "0"),
        ((N * 16 + Y) // 8, "n * 2"),
        ((N * 16 + Y) % 8, "y"),
        (X // 2 // 3, "x / 6"),
        (minimum(X + Y, 27), "x + y"),
        (minimum(X + Y, 26), "minimum(x + y, 26)"),
        (30 - (X + Y), "30 - (x + y)"),
        (ceil_div(N, 4) * (X + 1), "(n + 3) / 4 * (x + 1)"),
    ],
)
def test_what_is_known_is_folded_away(index, text):
    assert str(index) == text


def test_a_predicate_keeps_only_what_may_fail():
    assert str(less(X + Y, 28) & less(Y, N)) == "y < n"
    assert less(Y, N).substitute({"n": 4}).always
    assert not less(Y, N).substitute({"n": 3}).always


def test_a_run_time_value_cannot_steer_the_generator():
    with pytest.raises(TypeError, match="not known until the kernel runs"):
        bool(N % 4)
