import pytest


@pytest.fixture(autouse=True)
def _everywhere(compiled_once):
    """Many of these tests build a rig of their own."""
