import pytest


def mark_slow(*cases):
    """Return `cases` as parametrize values with the `slow` mark. A tuple holds the values of several parameters."""
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow) for case in cases]
