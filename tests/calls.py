"""What tests send to runners. It imports little, since every runner that uses it must load it."""

import os
import signal
import subprocess
import time


class Gate:
    """Holds calls until the test opens it, and records which have arrived."""

    def __init__(self, directory):
        directory.mkdir()
        self._opened, self._log = directory / "opened", directory / "arrivals"
        self._log.touch()

    def wait(self, value=None):
        with self._log.open("a") as log:
            log.write(f"{value}\n")
        deadline = time.monotonic() + 60  # A test that has failed must still be able to shut down.
        while not self._opened.exists() and time.monotonic() < deadline:
            time.sleep(0.005)
        return value

    def open(self):
        self._opened.touch()

    def arrivals(self):
        return self._log.read_text().splitlines()


def start_children(log):
    """Starts a plain child, one in a new session, and an orphan that ignores SIGTERM, and logs their ids."""
    plain = subprocess.Popen(["sleep", "300"])
    leader = subprocess.Popen(["sleep", "300"], start_new_session=True)
    previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    orphan = subprocess.check_output("sleep 300 >/dev/null & echo $!", shell=True, start_new_session=True)
    signal.signal(signal.SIGTERM, previous)
    with open(f"{log}.partial", "w") as file:
        print(plain.pid, leader.pid, int(orphan), os.getpid(), sep="\n", file=file)
    os.rename(file.name, log)
