import pytest

from cpid.core.spreadsheets import escape_formula, unescape_formula


@pytest.mark.parametrize("label", ["=1+1", "+1", "-left", "@SUM(A1)", "\t=1", "-1+2", "'=1", "''-3"])
def test_formula_is_escaped_and_round_trips(label):
    assert escape_formula(label) == f"'{label}"
    assert unescape_formula(escape_formula(label)) == label


@pytest.mark.parametrize("label", ["left", "a=b", "-3", "-0.5", "-1e-3", "'tis", ""])
def test_other_strings_are_unchanged(label):
    assert escape_formula(label) == unescape_formula(label) == label


def test_numbers_are_unchanged():
    assert [escape_formula(-1.5), escape_formula(None)] == [-1.5, None]
