"""Packs a directory for `--upload`, and unpacks it on a node."""

import os
import re
import shutil
import stat
import tarfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO, Final

from slotyard import limits
from slotyard.entries import lines_in
from slotyard.errors import InvalidRequest
from slotyard.files import remove_tree
from slotyard.sizes import format_size

FILES_LIMIT: Final = 200_000
_SKIPPED: Final = frozenset({".git", ".hg", ".svn", ".venv", "__pycache__", ".slotyard"})


@dataclass(frozen=True, slots=True)
class _Rule:
    """A line of a .gitignore file."""

    parts: tuple[str, ...]
    depth: int
    """The position in an absolute path from which `parts` must match; -1 to match its last name alone."""
    only_directories: bool
    ignores: bool


def pack(directory: Path, into: IO[bytes]) -> None:
    """Writes a gzipped tar file of the directory, less version control, environments and ignored files."""
    try:
        entries = _list(directory)
        with tarfile.open(fileobj=into, mode="w:gz", compresslevel=1) as archive:
            for path in entries:
                archive.inodes.clear()  # type: ignore[attr-defined]  # A hard link is stored as a file of its own.
                archive.add(path, str(path.relative_to(directory)), recursive=False)
    except OSError as error:
        raise InvalidRequest(
            f"cannot upload {error.filename or directory}: {error.strerror or error}"
        ) from None


def unpack(source: Path, directory: Path) -> None:
    """Links are made last, so that nothing is written through one, and so outside the directory."""
    directory.mkdir(parents=True)
    links, size = [], 0
    try:
        with tarfile.open(source, "r|gz") as archive:
            for count, member in enumerate(archive):
                name = PurePosixPath(member.name)
                if name.is_absolute() or ".." in name.parts:
                    raise InvalidRequest(f"the upload holds a path outside its directory: {member.name!r}")
                if (size := size + member.size) > limits.UPLOAD_BYTES or count > FILES_LIMIT:
                    raise InvalidRequest(
                        f"the upload passes the limit of {format_size(limits.UPLOAD_BYTES)} or "
                        f"{FILES_LIMIT:,} files"
                    )
                target = directory / name
                (target if member.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
                if member.issym():
                    links.append((target, member.linkname))
                elif member.isfile() and (content := archive.extractfile(member)):
                    with target.open("wb") as file:
                        shutil.copyfileobj(content, file)
                    target.chmod(member.mode & 0o777)
                    os.utime(target, (member.mtime, member.mtime))
        for target, destination in links:
            target.symlink_to(destination)
    except Exception as error:
        remove_tree(directory)
        if isinstance(error, InvalidRequest | OSError):
            raise
        # Any field of an archive can hold anything, so errors come in many types.
        raise InvalidRequest(f"the upload is not a gzipped tar file that can be unpacked: {error}") from None


def _list(directory: Path) -> list[Path]:
    entries, sizes = [], Counter[str]()
    for path, size in _walk(directory, _outer_rules(directory)):
        entries.append(path)
        top, *rest = path.relative_to(directory).parts
        sizes[f"{top}/" if rest else top] += size
        if len(entries) > FILES_LIMIT:
            break
    if sizes.total() > limits.UPLOAD_BYTES or len(entries) > FILES_LIMIT:
        biggest = ", ".join(f"{name} ({format_size(size)})" for name, size in sizes.most_common(5) if size)
        raise InvalidRequest(
            f"{directory} is too large to upload: {format_size(sizes.total())} in {len(entries):,} files, "
            "and the "
            f"limit is {format_size(limits.UPLOAD_BYTES)} in {FILES_LIMIT:,}\n"
            f"the biggest are {biggest}\nlist what the job does not need in .gitignore"
        )
    return entries


def _outer_rules(directory: Path) -> list[_Rule]:
    """The .gitignore files above the directory, as far as its repository's root."""
    if (directory / ".git").exists():
        return []
    rules: list[_Rule] = []
    for parent in directory.parents:
        rules[:0] = _rules_in(parent)
        if (parent / ".git").exists():
            # A directory that is itself ignored was chosen on purpose, and would otherwise be sent empty.
            inside = (each for each in (directory, *directory.parents) if parent in each.parents)
            return [] if any(_is_ignored(each, True, rules) for each in inside) else rules
    return []


def _rules_in(directory: Path) -> list[_Rule]:
    file = directory / ".gitignore"
    if not file.is_file():
        return []
    rules = []
    for line in map(os.fsdecode, lines_in(file.read_bytes(), str(file))):
        pattern = re.sub(r"(?<!\\) +$", "", line).removeprefix("!")
        if line.startswith("#") or not pattern.strip("/"):
            continue
        # In fnmatch's syntax, brackets escape a character, and only `!` negates a set.
        glob = re.sub(
            r"\\([*?[])|\\(.)", lambda match: match[2] or f"[{match[1]}]", pattern.replace("[^", "[!")
        )
        rules.append(
            _Rule(
                parts=tuple(glob.strip("/").split("/")),
                depth=len(directory.parts) if "/" in glob.rstrip("/") else -1,
                only_directories=glob.endswith("/"),
                ignores=not line.startswith("!"),
            )
        )
    return rules


def _is_ignored(path: Path, is_directory: bool, rules: Sequence[_Rule]) -> bool:
    """The last rule that matches the path itself decides. An ignored directory is never entered."""
    names = path.parts
    for rule in reversed(rules):
        if (is_directory or not rule.only_directories) and _matches(rule.parts, names[rule.depth :]):
            return rule.ignores
    return False


def _matches(parts: Sequence[str], names: Sequence[str]) -> bool:
    if not parts or not names:
        return not parts and not names
    if parts[0] == "**":
        return len(parts) == 1 or any(_matches(parts[1:], names[skip:]) for skip in range(len(names)))
    return fnmatchcase(names[0], parts[0]) and _matches(parts[1:], names[1:])


def _walk(directory: Path, rules: Sequence[_Rule]) -> Iterator[tuple[Path, int]]:
    rules = [*rules, *_rules_in(directory)]
    for path in sorted(directory.iterdir()):
        info = path.lstat()
        is_directory = stat.S_ISDIR(info.st_mode)
        if path.name in _SKIPPED or _is_ignored(path, is_directory, rules):
            continue
        if is_directory and not ((path / "pyvenv.cfg").exists() or (path / "conda-meta").exists()):
            yield path, 0
            yield from _walk(path, rules)
        elif stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode):
            yield path, info.st_size
