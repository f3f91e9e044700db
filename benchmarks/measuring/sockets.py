"""The traffic of this process's TCP sockets, from Linux's `tcp_info`."""

import contextlib
import os
import socket
import struct
from collections.abc import Callable

_COUNTERS_AT = 120  # The bytes that were sent and acknowledged, and then those received.


def bytes_of(call: Callable[[], object]) -> int:
    """Those sent and received in a second call. The first sends programs too."""
    call()
    before = _bytes_so_far()
    call()
    return _bytes_so_far() - before


def _bytes_so_far() -> int:
    total = 0
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{number}").startswith("socket:"):
                with socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as copy:
                    info = copy.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                total += sum(struct.unpack_from("QQ", info, _COUNTERS_AT))
    return total
