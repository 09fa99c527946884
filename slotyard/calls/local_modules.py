"""Ships the source of the submitter's own modules, for nodes that do not share its files."""

import io
import os
import sys
import sysconfig
from types import ModuleType
from typing import Final

from slotyard import limits

_OWN: Final = frozenset({"__main__", "__mp_main__", "slotyard", "slotyard_cli", "jobmanager", "taskmanager"})
SOURCE_BYTES: Final = 32 * limits.MIB
"""Modules beyond this much are left to the nodes' own files."""


class LocalModules:
    """The imported modules that are neither in the standard library nor installed."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._sources: dict[str, bytes] = {}
        self._size = 0
        self._standard = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.__file__) + os.sep)

    def refresh(self) -> bytes | None:
        """A zip file of them all, if any has been imported since the last call."""
        modules, before = sys.modules.copy(), len(self._sources)
        for name in sorted(name for name in modules.keys() - self._seen if isinstance(name, str)):
            self._seen.add(name)
            # Not `isinstance`, which cffi's stand-ins fool, nor `getattr`, which makes a lazy module load.
            if issubclass(type(modules[name]), ModuleType):
                namespace = object.__getattribute__(modules[name], "__dict__")
                self._consider(name, namespace.get("__file__"), "__path__" in namespace)
        return self._zip() if len(self._sources) > before else None

    def _consider(self, name: str, file: object, is_package: bool) -> None:
        if not isinstance(file, str) or not file.endswith(".py") or name.partition(".")[0] in _OWN:
            return
        if file.startswith(self._standard) or "/site-packages/" in file or "/dist-packages/" in file:
            return
        try:
            with open(file, "rb") as source:
                data = source.read(SOURCE_BYTES - self._size + 1)
        except OSError:
            return
        if self._size + len(data) <= SOURCE_BYTES:
            self._size += len(data)
            self._sources[name.replace(".", "/") + ("/__init__.py" if is_package else ".py")] = data

    def _zip(self) -> bytes:
        import zipfile

        # Namespace packages are found only through entries for their directories.
        directories = {
            path[: at + 1] for path in self._sources for at, letter in enumerate(path) if letter == "/"
        }
        with io.BytesIO() as buffer:
            with zipfile.ZipFile(buffer, "w") as archive:
                for path in sorted(directories | self._sources.keys()):
                    archive.writestr(zipfile.ZipInfo(path), self._sources.get(path, b""))
            return buffer.getvalue()
