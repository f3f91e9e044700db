"""Runs a program in a process of its own, which is forked from one that has imported TensorFlow.

That import would otherwise take most of a small run's time. It starts no threads and no devices.
"""

import multiprocessing
import os
import pathlib
import runpy
import subprocess
import sys
import tempfile

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tensorflow", "keras"])


def run(program, *flags, folder=None, stdin=None):
    """As `subprocess.run` of `python program flags`, with its output captured as text."""
    command = [str(program), *map(str, flags)]
    with tempfile.TemporaryDirectory() as name:
        streams = [pathlib.Path(name, x) for x in ("in", "out", "err")]
        streams[0].write_bytes((stdin or "").encode())
        process = _CONTEXT.Process(target=_main, args=(command, folder or os.getcwd(), streams))
        process.start()
        process.join()
        output, errors = (path.read_text("utf-8") for path in streams[1:])
    return subprocess.CompletedProcess(command, process.exitcode, output, errors)


def _main(command, folder, streams):
    os.chdir(folder)
    for number in (1, 2):
        os.dup2(os.open(streams[number], os.O_WRONLY | os.O_CREAT), number)
    sys.argv, sys.path[0] = command, os.path.dirname(command[0])
    with open(streams[0], encoding="utf-8") as sys.stdin:
        runpy.run_path(command[0], run_name="__main__")
