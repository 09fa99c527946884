"""Turns the paths, directories and patterns that a user names into files."""

import fnmatch
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Final, NamedTuple

from slotyard.errors import InvalidRequest
from slotyard.runner.program import OperatorFailed

PathName = str | os.PathLike[str]
Paths = PathName | Iterable[PathName]

_WILDCARD: Final = re.compile(r"[*?[]")
_URL: Final = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://")


class File(NamedTuple):
    name: str
    """As the user would write it: relative, if what named it is."""
    size: int
    modified: int


def checked_path(path: object) -> str:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or not name or "\0" in name:
        raise InvalidRequest(f"{path!r:.100} is not a path: give a string or a pathlib.Path")
    if _URL.match(name):
        raise InvalidRequest(f"{name} is a URL: give a path on a file system that the nodes share")
    return os.path.expanduser(name)


def printable(name: str) -> str:
    """A file's name need not be valid UTF-8, and an error's text must be."""
    return os.fsencode(name).decode(errors="backslashreplace")


def this_node() -> str:
    return f"node {os.environ.get('SLOTYARD_NODE') or os.uname().nodename}"


class Inputs:
    """What a source reads. Relative paths start at the directory that the client is in."""

    def __init__(self, paths: Paths) -> None:
        if isinstance(paths, str | bytes) or not isinstance(paths, Iterable) or hasattr(paths, "read"):
            self._patterns = [checked_path(paths)]
        else:
            self._patterns = [checked_path(path) for path in paths]
        if not self._patterns:
            raise InvalidRequest("the list of paths is empty: name at least one file, directory or pattern")
        if isinstance(paths, set | frozenset):
            self._patterns.sort()
        self._root = os.getcwd()

    @property
    def label(self) -> str:
        others = len(self._patterns) - 1
        return printable(self._patterns[0]) + (f" and {others:,} more" if others else "")

    def path(self, name: str) -> str:
        return os.path.join(self._root, name)

    def files(self) -> list[File]:
        """In the order of the patterns, and sorted within each. Patterns that overlap add no duplicates."""
        files: list[File] = []
        seen: set[str] = set()
        try:
            for pattern in self._patterns:
                for name in self._expand(pattern):
                    normal = os.path.normpath(self.path(name))
                    if name == pattern or normal not in seen:
                        seen.add(normal)
                        files.append(self._inspect(name))
        except OSError as error:
            name = printable(error.filename or self.label)
            raise OperatorFailed(f"cannot read {name} on {this_node()}: {error.strerror}") from None
        return files

    def present(self) -> list[File]:
        """What a watch sees: there may be none yet, and any may go while they are listed."""
        files: dict[str, File] = {}
        for pattern in self._patterns:
            top = os.path.dirname(_WILDCARD.split(pattern)[0]) if _WILDCARD.search(pattern) else pattern
            if not os.path.exists(self.path(top)):
                raise OperatorFailed(
                    printable(f"cannot watch {self.path(top)}: it does not exist on {this_node()}\n")
                    + "make the directory first, on a file system that all nodes share"
                )
            try:
                for name in sorted(
                    {name for each in self._matches(pattern) for name in self._files_at(each)}
                ):
                    with suppress(FileNotFoundError):
                        files.setdefault(os.path.normpath(self.path(name)), self._inspect(name))
            except OSError as error:
                name = printable(error.filename or self.label)
                raise OperatorFailed(f"cannot read {name} on {this_node()}: {error.strerror}") from None
        return list(files.values())

    def would_read(self, path: str) -> bool:
        """Whether a file there would be listed, as far as names tell. It need not exist."""
        names = os.path.normpath(path).split("/")
        return any(_covers(os.path.normpath(self.path(each)).split("/"), names) for each in self._patterns)

    def _matches(self, pattern: str) -> list[str]:
        if os.path.lexists(self.path(pattern)):
            return [pattern]
        return list(self._match("/" if pattern.startswith("/") else "", pattern.lstrip("/").split("/")))

    def _expand(self, pattern: str) -> list[str]:
        matches = self._matches(pattern)
        if names := {name for match in matches for name in self._files_at(match)}:
            return sorted(names)
        if matches:
            problem = "holds no files, but for any whose names start with . or _"
        else:
            problem = "matches no file" if _WILDCARD.search(pattern) else "does not exist"
        where = "" if pattern.startswith("/") else f"relative paths start at {self._root}, and "
        raise OperatorFailed(
            printable(f"{pattern} {problem} on {this_node()}\n{where}every node must see the same files")
        )

    def _match(self, directory: str, parts: list[str]) -> Iterator[str]:
        """Unlike `glob`, this does not pass over a directory that it cannot read."""
        if not parts:
            yield directory
            return
        if not os.path.isdir(self.path(directory)):
            return
        part, rest = parts[0], parts[1:]
        if part == "**":
            for below in self._directories(directory, "."):
                yield from self._match(below, rest or ["*"])
            return
        if os.path.lexists(self.path(os.path.join(directory, part))):
            names = [part]
        elif _WILDCARD.search(part):
            names = fnmatch.filter((entry.name for entry in _entries(self.path(directory))), part)
            names = [name for name in names if part.startswith(".") or not name.startswith(".")]
        else:
            names = []
        for name in names:
            yield from self._match(os.path.join(directory, name), rest)

    def _files_at(self, name: str) -> Iterator[str]:
        if not os.path.isdir(self.path(name)):
            yield name
            return
        for directory in self._directories(name, "._"):
            for entry in _entries(self.path(directory)):
                if entry.name[0] not in "._" and not entry.is_dir():
                    yield os.path.join(directory, entry.name)

    def _directories(self, top: str, hidden: str, above: tuple[str, ...] = ()) -> Iterator[str]:
        """`top` and those below it. Links are followed, but not round a loop."""
        real = os.path.realpath(self.path(top))
        if real in above:
            return
        yield top
        for entry in _entries(self.path(top)):
            if entry.name[0] not in hidden and entry.is_dir():
                yield from self._directories(os.path.join(top, entry.name), hidden, (*above, real))

    def _inspect(self, name: str) -> File:
        status = os.stat(self.path(name))
        if not stat.S_ISREG(status.st_mode):
            raise OperatorFailed(
                f"{printable(name)} is a pipe, socket or device, which cannot be read again after a failure\n"
                "save it to a file first"
            )
        return File(name, status.st_size, status.st_mtime_ns)


def _covers(pattern: list[str], names: list[str]) -> bool:
    if not pattern:
        return all(name[0] not in "._" for name in names)
    if not names:
        return False
    visible = not names[0].startswith(".") or pattern[0].startswith(".")
    if pattern[0] == "**":
        return _covers(pattern[1:], names) or (visible and _covers(pattern, names[1:]))
    matches = names[0] == pattern[0] or (visible and fnmatch.fnmatchcase(names[0], pattern[0]))
    return matches and _covers(pattern[1:], names[1:])


def _entries(directory: str) -> list[os.DirEntry[str]]:
    """Leaves out links to the directory itself or to one above it."""
    here = os.path.join(os.path.realpath(directory), "")
    try:
        entries = os.scandir(directory)
    except FileNotFoundError:  # It was removed after its parent was listed.
        return []
    return [
        entry
        for entry in entries
        if not (entry.is_symlink() and here.startswith(os.path.join(os.path.realpath(entry), "")))
    ]
