"""What installing brings, and what importing refuses."""

import configparser
import pathlib
import runpy
import shutil
import subprocess
import sys
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

ROOT = pathlib.Path(__file__).parent.parent


def import_library():
    """Runs the check again, as the first import does."""
    runpy.run_path(str(ROOT / "sampled_seq_loss/base/versions.py"))


def test_only_its_own_extra_names_a_distribution_of_tensorflow():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lists = {"": setup["options"]["install_requires"], **setup["options.extras_require"]}
    assert [name for name, needs in lists.items() if "tensorflow" in needs] == ["tensorflow"]


def test_a_missing_tensorflow_is_named_before_anything_else_fails():
    program = "import sys; sys.modules['tensorflow'] = None; import sampled_seq_loss"
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert b"pip install --upgrade tensorflow" in result.stderr.splitlines()[-1]


def test_the_empty_folder_of_a_removed_tensorflow_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", types.ModuleType("tensorflow"))
    with pytest.raises(ImportError, match="pip install --upgrade tensorflow"):
        import_library()


@pytest.mark.parametrize(
    ("versions", "error"),
    [
        (("2.9.3", "3.10.0", "1.26.4"), "2.16 or later. Found: 2.9.3"),
        (("2.15.1", "3.16.0", "1.26.4"), "2.16 or later. Found: 2.15.1"),
        (("2.16.2", "3.16.0", "1.26.4"), "keras<3.16"),
        (("2.22.1", "3.16.0", "1.26.4"), "keras<3.16"),
        (("2.16.0-rc0", "3.15.1", "1.26.4"), None),
        (("2.23.0-dev20270101", "3.17.0.dev2027010103", "2.0.0rc1"), None),
    ],
)
def test_versions_that_cannot_work_are_refused(monkeypatch, versions, error):
    for module, version in zip((tf, keras, np), versions, strict=True):
        monkeypatch.setattr(module, "__version__", version)
    if error is None:
        import_library()
    else:
        with pytest.raises(ImportError, match=error):
            import_library()


@pytest.mark.skipif(not shutil.which("make"), reason="it runs make")
@pytest.mark.parametrize("minor", [10, 11, 13])
def test_make_leaves_out_keras_hub_only_on_python_3_10_and_says_so(minor):
    command = ["make", "--dry-run", "test", f"PYTHON=echo Python 3.{minor}.1"]
    plan = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert ("Leaving out tests/hub" in plan) == (minor == 10)
    assert ("worksteal tests/hub" in plan) == (minor > 10)
