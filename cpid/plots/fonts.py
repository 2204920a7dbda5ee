"""Font fallback for characters that the default font lacks, such as Chinese ones."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

_PLACEHOLDER_FAMILY_PREFIX = "Last Resort"
"""This font maps every character to a box."""


def apply_fallback_fonts(figure: Figure) -> None:
    """Append to the font families of `figure`'s text the installed ones that have the glyphs which it lacks."""
    texts = figure.findobj(Text)
    characters = frozenset(character for text in texts for character in text.get_text() if character.isprintable())
    if families := _find_fallback_families(_find_missing_characters(characters, font_manager.FontProperties())):
        for text in texts:
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))


def _find_missing_characters(characters: frozenset[str], properties: font_manager.FontProperties) -> frozenset[str]:
    font = font_manager.get_font(font_manager.findfont(properties))
    return frozenset(character for character in characters if not font.get_char_index(ord(character)))


@cache
def _find_fallback_families(characters: frozenset[str]) -> tuple[str, ...]:
    """Return font families that cover as many of `characters` as possible, greedily."""
    missing_by_family = {
        family: _find_missing_characters(characters, font_manager.FontProperties(family=[family]))
        for family in (_list_families() if characters else ())
    }
    families = []
    for family in sorted(missing_by_family, key=lambda family: (len(missing_by_family[family]), "Sans" not in family)):
        if characters - missing_by_family[family]:
            families.append(family)
            characters &= missing_by_family[family]
    return tuple(families)


def _list_families() -> Iterator[str]:
    manager = font_manager.fontManager
    # Matplotlib's font cache does not notice fonts that were installed after it was written.
    for path in sorted(set(font_manager.findSystemFonts()) - {entry.fname for entry in manager.ttflist}):
        with suppress(OSError, RuntimeError):  # Raised for corrupt files and for bitmap fonts.
            manager.addfont(path)
    for family in sorted({entry.name for entry in manager.ttflist if entry.style == "normal" and entry.weight == 400}):
        if not family.startswith(_PLACEHOLDER_FAMILY_PREFIX):
            yield family
