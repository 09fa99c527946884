"""Made-up GPUs, behind a library that stands in for the driver's."""

import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support import require_program


class Card(NamedTuple):
    uuid: str
    bus: int
    model: str = "NVIDIA A100-SXM4-80GB"
    processes: int = 0
    mig: bool = False
    parent: int = -1


class Driver:
    def __init__(self, directory):
        self.library, self._file = directory / "libnvidia-ml.so.1", directory / "devices"
        self.env = {"LD_LIBRARY_PATH": str(directory), "NVML_STAND_IN": str(self._file)}
        source = Path(__file__).with_name("nvml_stand_in.c")
        subprocess.run(
            [require_program("cc"), "-w", "-shared", "-fPIC", "-o", self.library, source], check=True
        )

    def has(self, *cards):
        lines = (f"{c.parent} {c.bus} {c.mig:d} {c.processes} {c.uuid} {c.model}\n" for c in cards)
        self._file.with_suffix(".next").write_text("".join(lines))
        self._file.with_suffix(".next").rename(self._file)


def without_nvml(directory):
    """The environment of a daemon that finds no GPU by itself, even on a machine that has some."""
    (directory / "pynvml.py").write_text("raise ImportError")
    return {"PYTHONPATH": str(directory)}
