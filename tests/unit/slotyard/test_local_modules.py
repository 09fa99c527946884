import io
import sys
import types
import zipfile

from slotyard.calls.local_modules import LocalModules


class Impostor:
    """Claims to be a module and has no namespace, as cffi's libraries do."""

    __slots__ = ()
    __class__ = types.ModuleType


class Lazy(types.ModuleType):
    def __getattribute__(self, name):
        raise AssertionError(f"looking up {name} would load the module")


def test_odd_entries_of_sys_modules_are_passed_over(monkeypatch, tmp_path):
    (tmp_path / "mine.py").write_text("x = 1\n")
    mine = types.ModuleType("mine")
    mine.__file__ = str(tmp_path / "mine.py")
    with monkeypatch.context() as patch:
        for name, module in {
            "impostor": Impostor(),
            "lazy": Lazy("lazy"),
            "blocked": None,
            "mine": mine,
        }.items():
            patch.setitem(sys.modules, name, module)
        archive = zipfile.ZipFile(io.BytesIO(LocalModules().refresh()))
    assert archive.read("mine.py") == b"x = 1\n"
