from pathlib import Path

from jagslite.library.reference import render_page


def test_reference_page_matches_specifications():
    saved = (Path(__file__).parents[2] / "docs" / "reference.md").read_text(encoding="utf-8")
    assert saved == render_page(), "run `python -m jagslite.library.reference`"
