"""Strategies whose tasks talk over gRPC, here on the loopback interface."""

import os
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's socket counters")
@pytest.mark.parametrize("program", ["workers", "servers"])
def test_the_update_is_that_of_one_device_and_no_table_travels(program):
    result = subprocess.run(
        [sys.executable, ROOT / "tests/cluster_tasks.py", program],
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join([str(ROOT / x) for x in (".", "examples", "benchmarks")])},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0 and "passed" in result.stdout, result.stderr
