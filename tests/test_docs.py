import pathlib
import re
import runpy

import pytest

import sampled_seq_loss

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
SNIPPETS = {
    name: re.findall(r"^```python\n(.*?)^```", text, re.M | re.S) for name, text in PAGES.items()
}


@pytest.mark.parametrize("page", sorted(name for name, snippets in SNIPPETS.items() if snippets))
def test_the_snippets_of_a_page_run_in_order(page, tmp_path):
    # AutoGraph needs the source in a file.
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(SNIPPETS[page]))
    names = runpy.run_path(str(script))
    assert 0 < float(names.get("loss", names.get("exact"))) < 100


@pytest.mark.parametrize("name", sampled_seq_loss.__all__)
def test_every_public_name_is_documented(name):
    assert f"`{name}" in PAGES["reference.md"] + PAGES["sampling.md"]
    assert ">>>" in getattr(sampled_seq_loss, name).__doc__
