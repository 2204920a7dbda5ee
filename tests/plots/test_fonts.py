import warnings
from pathlib import Path

from conftest import call_command
from fake_runs import write_run
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from cpid.plots import run_summary

FAMILY = "TestScript"
LABEL = "\U00017000\U00017001"
"""Tangut characters, which are rare enough that an installed font seldom has them."""


def write_font(path, characters):
    pen = TTGlyphPen(None)
    pen.moveTo((100, 0))
    pen.lineTo((500, 700))
    pen.lineTo((900, 0))
    pen.closePath()
    glyph_names, builder = [".notdef", "triangle"], FontBuilder(1000)
    builder.setupGlyphOrder(glyph_names)
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "triangle"))
    builder.setupGlyf(dict.fromkeys(glyph_names, pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys(glyph_names, (1000, 100)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": FAMILY, "styleName": "Regular", "psName": FAMILY})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


def test_glyph_fallback_uses_uncached_font(monkeypatch, caplog):
    write_font(font_path := str(Path("script.ttf").resolve()), LABEL)
    (corrupt_path := Path("corrupt.ttf").resolve()).write_text("not a font")
    manager = font_manager.fontManager
    monkeypatch.setattr(manager, "ttflist", [entry for entry in manager.ttflist if entry.name == "DejaVu Sans"])
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [font_path, str(corrupt_path)])
    # The gain adds mathtext to the label.
    directories = [write_run(str(kp), status="running", label=LABEL, kp=kp) for kp in (0, 1)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph .* missing")
        assert call_command("plot", "runs").code == 0
        run_summary.write_run_summary(directories[0], Path("curves.png"))
    assert not caplog.records  # Mathtext logs a missing glyph.
    assert FAMILY.encode() in Path("runs/figures/curves.pdf").read_bytes()
