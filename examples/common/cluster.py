"""A TensorFlow cluster of processes on this machine."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading

_IS_CHILD = "LOCAL_CLUSTER_CHILD"


def start(jobs: dict[str, int]) -> None:
    """Sets `TF_CONFIG`, unless a real cluster has.

    This process becomes the first task of the first job, and starts the same command for each of
    the others. They end when it does, and it ends if one of them fails.
    """
    if _IS_CHILD in os.environ:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    if "TF_CONFIG" in os.environ:
        return
    cluster = free_addresses(jobs)
    os.environ["TF_CONFIG"], *others = (
        json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
        for job, size in jobs.items()
        for index in range(size)
    )
    for config in others:
        quiet = {"TF_CPP_MIN_LOG_LEVEL": "2"}
        child = subprocess.Popen(
            [sys.executable, *sys.argv],
            env=quiet | os.environ | {"TF_CONFIG": config, _IS_CHILD: "1"},
            stdin=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for this process alone.
        )
        threading.Thread(target=_exit_if_failed, args=[child], daemon=True).start()


def free_addresses(jobs: dict[str, int]) -> dict[str, list[str]]:
    """An address on this machine for each task of each job."""
    with contextlib.ExitStack() as held:  # All at once, so that the ports differ.

        def address() -> str:
            listener = held.enter_context(socket.create_server(("localhost", 0)))
            return f"localhost:{listener.getsockname()[1]}"

        return {job: [address() for _ in range(size)] for job, size in jobs.items()}


def _exit_with_parent() -> None:
    """The pipe closes however the parent ends. A server would otherwise wait for ever."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _exit_if_failed(child: subprocess.Popen[bytes]) -> None:
    """The other tasks would wait for it."""
    if child.wait():
        print(f"Error: a task of the cluster ended with code {child.returncode}.", file=sys.stderr)
        os._exit(1)
