"""Files that daemons keep: private, replaced whole, and held by one process at a time."""

import fcntl
import os
import stat
from contextlib import suppress
from pathlib import Path

from slotyard.errors import Refused


def write_private(path: Path, text: str) -> None:
    """Replaces the file in one step, durably, with mode 0600."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
    sync_directory(path.parent)


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def lock_state_directory(directory: Path, daemon: str, way_out: str) -> None:
    """Makes the directory and holds it until this process ends. The lock file holds the process's id."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(directory / f"{daemon.lower()}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise Refused(f"cannot use the state directory {directory}: {error.strerror}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.read(descriptor, 32).decode(errors="replace").strip()
        os.close(descriptor)
        raise Refused(f"another {daemon} (process {holder}) is using {directory}\n{way_out}") from None
    os.ftruncate(descriptor, 0)
    os.write(descriptor, b"%d\n" % os.getpid())


def remove_tree(path: str | Path) -> None:
    """Removes as much as its owner can, read-only parts included, and never raises.

    A task may nest directories deeper than a path or Python's recursion can go, so each is first moved up.
    """
    root = os.fspath(path)
    with suppress(OSError):
        if not stat.S_ISDIR(os.lstat(root).st_mode):
            os.unlink(root)
            return
        os.chmod(root, 0o700)
    pending = [root]
    while pending:
        directory = pending.pop()
        with suppress(OSError):
            for entry in list(os.scandir(directory)):
                with suppress(OSError):
                    pending += _unlink_or_lift(entry, root)
            os.rmdir(directory)
    with suppress(OSError):
        os.rmdir(root)


def _unlink_or_lift(entry: os.DirEntry[str], root: str) -> list[str]:
    if not entry.is_dir(follow_symlinks=False):
        os.unlink(entry.path)
        return []
    lifted = os.path.join(root, f".removing-{os.urandom(8).hex()}")
    os.chmod(entry.path, 0o700)
    os.rename(entry.path, lifted)
    return [lifted]
