"""One slot's cgroups, in the two versions of the kernel's interface."""

import errno
import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from slotyard.runner.usage import count_kills
from taskmanager.keeper.cgroups import remove_cgroup
from taskmanager.keeper.messages import CgroupFiles
from taskmanager.limits.enforcer import Use

_PERIOD: Final = 100_000
"""Microseconds, and the kernel's default."""
_LEAST_QUOTA: Final = 1000


def write(file: Path, value: str | int) -> None:
    """Never makes the file, so that one which this kernel lacks raises FileNotFoundError."""
    descriptor = os.open(file, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)


def _quota(vcore: int) -> int:
    return max(vcore * _PERIOD // 1000, _LEAST_QUOTA)


def _stat(directory: Path) -> dict[str, int]:
    words = (directory / "memory.stat").read_text().split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


class _Directories:
    """Makes them, and locks them so that no other TaskManager takes them for abandoned."""

    by_kernel: Final = True

    def __init__(self, directories: Sequence[Path], files: CgroupFiles) -> None:
        self.files = files
        self._locks: dict[Path, int] = {}
        self._directories = directories
        try:
            self.renew()
        except OSError:
            self.remove()
            raise

    def renew(self) -> None:
        self.remove()
        for directory in self._directories:
            while directory not in self._locks:
                self._make(directory)

    def kills(self) -> int:
        return count_kills(Path(self.files.kills).read_bytes())

    def remove(self) -> bool:
        for directory in list(self._locks):
            if remove_cgroup(str(directory)):
                os.close(self._locks.pop(directory))
        return not self._locks

    def _make(self, directory: Path) -> None:
        """Leaves no lock if another TaskManager removed it first."""
        directory.mkdir(exist_ok=True)
        try:
            self._locks[directory] = os.open(directory, os.O_RDONLY)
        except FileNotFoundError:
            return
        fcntl.flock(self._locks[directory], fcntl.LOCK_EX)
        if not directory.exists():
            os.close(self._locks.pop(directory))


class CgroupV1(_Directories):
    def __init__(self, memory_home: Path, cpu_home: Path, name: str) -> None:
        self._memory, self._cpu = memory_home / name, cpu_home / name
        # A keeper has one thread, and moving a thread takes no lock on all of the machine's processes.
        files = CgroupFiles(
            inside=[str(self._memory / "tasks"), str(self._cpu / "tasks")],
            outside=[str(cpu_home / "tasks"), str(memory_home / "tasks")],
            kills=str(self._memory / "memory.oom_control"),
            stat=str(self._memory / "memory.stat"),
        )
        super().__init__([self._memory, self._cpu], files)
        self._limit = self._memory / "memory.limit_in_bytes"
        self._with_swap = self._memory / "memory.memsw.limit_in_bytes"

    def set_cpu(self, vcore: int) -> None:
        try:
            write(self._cpu / "cpu.cfs_quota_us", _quota(vcore) if vcore else -1)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            # It is more than the TaskManager's own cgroup has, whose quota then binds.
            write(self._cpu / "cpu.cfs_quota_us", -1)

    def raise_memory(self, limit: int) -> None:
        # The limit with swap may never be the lower of the two.
        with suppress(FileNotFoundError):
            write(self._with_swap, limit or -1)
        write(self._limit, limit or -1)

    def lower_memory(self, limit: int) -> bool:
        before = self._limit.read_text()
        write(self._memory / "memory.swappiness", 0)  # For kernels that do not account for swap.
        # A parent can hand down a setting under which a task at its limit hangs instead of dying.
        write(self._memory / "memory.oom_control", 0)
        try:
            write(self._limit, limit)
            with suppress(FileNotFoundError):
                write(self._with_swap, limit)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            write(self._limit, before)
            return False
        return True

    def measure(self, keeper: int | None) -> Use:
        stat = _stat(self._memory)
        held = sum(stat.get(name, 0) for name in ("total_rss", "total_shmem", "total_swap"))
        return Use(held, stat.get("total_mapped_file", 0))


class CgroupV2(_Directories):
    def __init__(self, home: Path, own_leaf: Path, name: str) -> None:
        self._group = home / name
        files = CgroupFiles(
            inside=[str(self._group / "cgroup.procs")],
            outside=[str(own_leaf / "cgroup.procs")],
            kills=str(self._group / "memory.events"),
            stat=str(self._group / "memory.stat"),
        )
        super().__init__([self._group], files)

    def set_cpu(self, vcore: int) -> None:
        write(self._group / "cpu.max", f"{_quota(vcore) if vcore else 'max'} {_PERIOD}")

    def raise_memory(self, limit: int) -> None:
        write(self._group / "memory.max", limit or "max")
        with suppress(FileNotFoundError):
            write(self._group / "memory.swap.max", 0 if limit else "max")

    def lower_memory(self, limit: int) -> bool:
        # A `memory.max` below what is in use kills. `memory.high` only reclaims, and holds the use down.
        write(self._group / "memory.high", limit)
        try:
            if fits := int((self._group / "memory.current").read_text()) + self._swapped() <= limit:
                self.raise_memory(limit)
        finally:
            write(self._group / "memory.high", "max")
        return fits

    def measure(self, keeper: int | None) -> Use:
        stat = _stat(self._group)
        return Use(stat["anon"] + stat.get("shmem", 0) + self._swapped(), stat.get("file_mapped", 0))

    def _swapped(self) -> int:
        with suppress(FileNotFoundError):
            return int((self._group / "memory.swap.current").read_text())
        return 0
