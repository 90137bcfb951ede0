"""Damaged copies of a file, for property tests."""

import re

from hypothesis import strategies as st

_WORDS = [
    b"",
    b"null",
    b"[]",
    b"{}",
    b"[[1]]",
    b"-1",
    b"0",
    b"1e999",
    b"NaN",
    b"nan",
    b"true",
    b'"x"',
    b'""',
    b"9" * 400,
    b"\xff",
]


@st.composite
def damaged(draw, content):
    """Cut off, with a span gone, or with a value in another's place."""
    values = list(re.finditer(rb'"[^"\n]*"|[-\d.]+|\[[^][]*\]|\{[^{}]*\}', content))
    start, end = draw(st.sampled_from(values)).span()
    at, word = draw(st.integers(0, len(content))), draw(st.sampled_from(_WORDS))
    replaced = content[:start] + word + content[end:]
    return draw(
        st.sampled_from([replaced, replaced, replaced, content[:at], content[:at] + content[at + end - start :]])
    )
