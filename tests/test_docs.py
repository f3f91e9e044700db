import pathlib
import re
import runpy

import pytest
import tensorflow as tf

import sampled_seq_loss
from tests.support import mirrored

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
SNIPPETS = {
    name: re.findall(r"^```python\n(.*?)^```", text, re.M | re.S) for name, text in PAGES.items()
}


@pytest.mark.parametrize("page", sorted(name for name, snippets in SNIPPETS.items() if snippets))
def test_the_snippets_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # AutoGraph needs the source in a file.
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(SNIPPETS[page]))
    # A process has room for one strategy; see `mirrored`.
    strategy = mirrored()
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", lambda: strategy)
    names = runpy.run_path(str(script))
    assert 0 < float(names.get("loss", names.get("exact"))) < 100


PUBLIC = {
    name: getattr(module, name)
    for module in (sampled_seq_loss, sampled_seq_loss.compat)
    for name in module.__all__
    if name != "compat"
}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_name_is_documented(name):
    elsewhere = "README.md", "development.md", "examples.md", "migrating.md", "performance.md"
    assert any(f"`{name}" in text for page, text in PAGES.items() if page not in elsewhere)
    assert ">>>" in PUBLIC[name].__doc__
