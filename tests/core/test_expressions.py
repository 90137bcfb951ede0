"""The evaluator against Python's own, and the search for legal points against brute force."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tunefarm
from tests.support.kernels import made_up_target
from tunefarm.core.custom.expressions import Expression
from tunefarm.core.custom.points import Points
from tunefarm.core.target import Problem
from tunefarm.kernels.backends import space_for
from tunefarm.search.proposing import Search

VALUES = {"a": [-3, 0, 1, 2, 8], "a_b": [0, 1, 4, 64], "b": [0.5, 2, 7]}
OPERATORS = ["+", "-", "*", "/", "//", "%", "&", "|", "^", ">>", "<", "<=", ">", ">=", "==", "!=", "and", "or"]
TEXTS = st.recursive(
    st.sampled_from([*VALUES, "0", "1", "2", "64", "0.5", "True", "(a ** 2)", "(1 << a_b)"]),
    lambda part: st.one_of(
        st.builds("{} {} {}".format, part, st.sampled_from(OPERATORS), part),
        st.builds(str.format, st.sampled_from(["({})", "-({})", "(not {})", "abs({})", "({} in (1, 2, 8))"]), part),
        st.builds(str.format, st.sampled_from(["min({}, {})", "({} if a else {})", "({} < a_b <= {})"]), part, part),
    ),
    max_leaves=8,
)


def by_python(texts, point):
    try:
        return all(eval(text, {}, point) for text in texts)
    except (ArithmeticError, TypeError, ValueError):
        return False


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.lists(TEXTS, min_size=1, max_size=3))
def test_the_legal_points_are_those_that_brute_force_finds(texts):
    everything = [dict(zip(VALUES, values, strict=True)) for values in itertools.product(*VALUES.values())]
    try:
        points = Points(VALUES, {}, [Expression(text, VALUES) for text in texts])
    except tunefarm.InputError as error:  # Only for a part that fails wherever it is reached.
        assert any(cause in str(error) for cause in ("by zero", "unsupported operand", "negative shift"))
        return
    legal = [point for point in everything if by_python(texts, point)]
    assert [point for point in everything if points.allows(point)] == legal
    assert sorted(map(str, points.walk(points.shuffled(random.Random(0)), 10**6))) == sorted(map(str, legal))


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.text("ab_019.,()[]*<+-='\" \\\0é:if", max_size=20))
def test_any_text_is_worked_out_or_refused(text):
    try:
        assert isinstance(Expression(text, "ab", lists=True)({"a": 9, "b": [1]}), int | float | str | list)
    except tunefarm.InputError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a + blok > 1", "column 5: unknown name blok; did you mean block"),
        ("a < open('x')", "column 5: only these can be called"),
        ("a < 9**9**9", "column 5: the number is too large"),
        ("a.__class__", "column 1: this is not allowed"),
        ("'x' * 10**9 == a", "column 1"),
        ("a &&  1", "write it as in Python"),
        ("-" * 3000 + "a", "nested"),
        ("[x for x in (1, 2)]", "not allowed"),
    ],
)
def test_what_is_not_allowed_is_refused_with_its_position(text, message):
    with pytest.raises(tunefarm.InputError, match=message):
        Expression(text, ["a", "block"])


@pytest.mark.parametrize(
    "text",
    [
        "[2**i for i in range(5) if i != 2]",
        "list(range(16, 65, 16)) + [1]",
        "[i * j for i in (1, 2) for j in range(i)]",
    ],
)
def test_value_lists_are_pythons(text):
    assert Expression(text, (), lists=True)({}) == eval(text)


@pytest.mark.parametrize(
    "text",
    [
        "range(10**12)",
        "[1] * 10**9",
        "[1 for i in range(60000) for j in range(60000) if 0]",
        "[9**9**i for i in range(9)]",
    ],
)
def test_a_costly_list_is_refused(text):
    with pytest.raises(tunefarm.InputError, match="cannot be evaluated"):
        Expression(text, (), lists=True)({})


def test_a_sparse_space_of_a_trillion_points_is_searched():
    names = "abcdefghijkl"
    mixed = " + ".join(f"{name} * {7**place % 9973}" for place, name in enumerate(names))
    workload = tunefarm.custom_kernel(
        "f",
        "void f(float *x) {}",
        parameters=dict.fromkeys(names, range(10)),
        restrictions=[f"({mixed}) % 10000 == 4321"],
        arguments=[{"name": "x", "dtype": "float32", "shape": [1], "role": "out"}],
    )
    picks = Search(space_for(Problem(workload, made_up_target())), "any").propose([], [], set(), 8, "0")
    assert len({str(config) for config, _ in picks}) == 8
    assert all(eval(mixed, {}, config) % 10000 == 4321 for config, _ in picks)


@pytest.mark.parametrize("text", ["a == 1 or (a, b) in [(2, 2)]", "(a, b) not in {(1, 1)}", "{a, b} != {1, 2}"])
def test_tuples_and_sets_are_pythons(text):
    for a, b in itertools.product((1, 2), repeat=2):
        assert Expression(text, "ab")({"a": a, "b": b}) == eval(text, {"a": a, "b": b})
