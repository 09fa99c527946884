"""Which processes the watchdog bills to a slot."""

import subprocess
import sys

from taskmanager.keeper.messages import KEEPER_NAME
from taskmanager.limits.watchdog import Watchdog
from tests.support import require

# A stand-in for a keeper. Its child waits before its exec, and again after it.
_KEEPER = f"""
import os, sys
open("/proc/self/comm", "wb", buffering=0).write({KEEPER_NAME!r})
held = b"x" * (20 << 20)
if os.fork() == 0:
    os.write(1, b"forked\\n")
    os.read(0, 1)
    os.execvp("sh", ["sh", "-c", "echo started; read line"])
os.wait()
"""


def test_a_task_is_not_billed_for_its_keepers_memory_while_it_starts():
    require(sys.platform == "linux", "/proc")
    watchdog, pipes = Watchdog(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-S", "-c", _KEEPER], **pipes) as keeper:
        assert keeper.stdout.readline() == b"forked\n"
        assert watchdog.measure(keeper.pid).held == 0
        keeper.stdin.write(b"\n")
        assert keeper.stdout.readline() == b"started\n"
        assert 0 < watchdog.measure(keeper.pid).held < 5 << 20
