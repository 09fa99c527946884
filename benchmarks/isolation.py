"""Runs each measurement in a fresh process, with an empty home and no network but loopback."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Final

import psutil

from benchmarks.model import Figures

ROOT: Final = Path(__file__).resolve().parent.parent
TIMEOUT_SECONDS: Final = 600
LOG_TAIL_LINES: Final = 25
PR_SET_CHILD_SUBREAPER: Final = 36
DROPPED_VARIABLES: Final = ("PYTHONDONTWRITEBYTECODE", "SLOTYARD_", "RAY_", "DASK_")


class IsolationUnavailable(Exception):
    """This machine gives out no network namespaces."""


class MeasurementFailed(Exception):
    """A measurement crashed, gave wrong results or ran out of time."""


class Isolation:
    def __init__(self) -> None:
        self._unshare = find_unshare_command()
        # Orphaned daemons become children of this process, so none lives on into the next measurement.
        if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
            raise OSError(ctypes.get_errno(), "cannot adopt orphaned processes")

    def measure(self, benchmark: str, measurement: int, contender: str) -> Figures:
        # The name is short because Ray puts Unix sockets, whose paths are limited, deep inside it.
        with tempfile.TemporaryDirectory(prefix="bench") as scratch:
            home = Path(scratch)
            figures, log = home / "figures.json", home / "output.log"
            arguments = [benchmark, str(measurement), contender, str(figures)]
            try:
                self._run(arguments, prepare_home(home), log)
            except subprocess.TimeoutExpired:
                raise MeasurementFailed(f"no result after {TIMEOUT_SECONDS} s\n{tail(log)}") from None
            except subprocess.CalledProcessError as error:
                raise MeasurementFailed(f"exit status {error.returncode}\n{tail(log)}") from None
            finally:
                kill_descendants()
            return dict(json.loads(figures.read_text()))

    def _run(self, arguments: list[str], environment: dict[str, str], log: Path) -> None:
        with log.open("wb") as output:
            subprocess.run(
                [*self._unshare, sys.executable, "-m", "benchmarks.measure", *arguments],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=TIMEOUT_SECONDS,
                check=True,
            )


def find_unshare_command() -> list[str]:
    if shutil.which("unshare") is None:
        raise IsolationUnavailable("benchmarks need Linux and `unshare`, which is part of util-linux")
    refusals = []
    for command in (["unshare", "-n"], ["unshare", "-r", "-n"]):
        attempt = subprocess.run([*command, "true"], capture_output=True, text=True, check=False)
        if attempt.returncode == 0:
            return command
        refusals.append(f"`{' '.join(command)}` says: {attempt.stderr.strip()}")
    raise IsolationUnavailable(
        "\n       ".join(
            [
                "cannot make the loopback-only network namespace that every measurement runs in",
                *refusals,
                "run as root (in a container, with CAP_SYS_ADMIN), or allow unprivileged user namespaces",
            ]
        )
    )


def prepare_home(home: Path) -> dict[str, str]:
    """Furnish an empty folder as the home of one measurement, and return its environment."""
    (home / "slotyard").mkdir()
    # Without this file, Ray asks cloud metadata services where it runs, even with usage stats off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(DROPPED_VARIABLES) and not name.lower().endswith("_proxy")
    }
    return inherited | {
        "HOME": str(home),
        "TMPDIR": str(home),
        "SLOTYARD_HOME": str(home / "slotyard"),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this makes Ray use loopback on any system, and not probe for an outward route.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


def tail(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:])
