"""Takes one measurement, as the fresh process inside a new network namespace."""

import fcntl
import json
import socket
import struct
import sys
from pathlib import Path
from typing import Final

SIOCSIFFLAGS: Final = 0x8914
IFF_UP: Final = 0x1


def bring_up_loopback() -> None:
    """Do what `ip link set lo up` does, without needing iproute2."""
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def main(benchmark: str, measurement: str, contender: str, figures_path: str) -> None:
    # Workers that multiprocessing spawns import this module again, and must not pay for the cases.
    from benchmarks.cases import BENCHMARKS

    bring_up_loopback()
    figures = BENCHMARKS[benchmark].measurements[int(measurement)](contender)
    Path(figures_path).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
