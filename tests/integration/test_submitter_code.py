"""Calls find the submitter's modules and interpreter, or say what their node lacks."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.programs import python, run_python
from tests.support import ROOT, require

pytestmark = pytest.mark.slow

OWN_VERSION = "{}.{}".format(*sys.version_info)
CLIENT_PACKAGES = ["cloudpickle", "grpcio", "msgspec", "pathspec", "protobuf", "psutil", "tblib"]


def without(directory):
    """A command prefix under which the directory is empty, as it is on a machine that does not share it."""
    prefix = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', directory]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"]).returncode == 0
    require(works, "mount namespaces")
    return prefix


def make_venv(interpreter, directory, *paths):
    """Returns its interpreter and its directory of packages."""
    subprocess.run([interpreter, "-m", "venv", "--without-pip", directory], check=True)
    (packages,) = directory.glob("lib/*/site-packages")
    (packages / "slotyard.pth").write_text("\n".join(map(str, [ROOT, *paths])))
    return directory / "bin" / "python", packages


def find_other_python():
    pyenv = shutil.which("pyenv") and subprocess.run(["pyenv", "root"], capture_output=True, text=True).stdout
    for minor in ("3.13", "3.12", "3.11"):
        name = f"python{minor}"
        candidates = [shutil.which(name), shutil.which(name, path=ROOT / ".tools" / "bin")]
        candidates += Path(pyenv.strip()).glob(f"versions/*/bin/{name}") if pyenv else ()
        for candidate in filter(None, candidates) if minor != OWN_VERSION else ():
            if subprocess.run([candidate, "-c", ""], capture_output=True).returncode == 0:
                return candidate, minor
    return None


@pytest.fixture(scope="session")
def other_python(tmp_path_factory):
    """The interpreter of a virtual environment on another minor version, and that version."""
    base, minor = require(find_other_python(), "a second minor version of Python")
    interpreter, _ = make_venv(base, tmp_path_factory.mktemp("other") / "venv")
    pins = [f"{name}=={version(name)}" for name in CLIENT_PACKAGES]
    pip = [sys.executable, "-m", "pip", "--python", interpreter, "install", "--quiet", "--no-compile"]
    done = subprocess.run([*pip, *pins], capture_output=True, text=True)
    require(done.returncode == 0, f"packages for Python {minor}: {done.stderr[-500:]}")
    return interpreter, minor


def test_local_modules_reach_nodes_that_lack_the_submitters_files(cluster, tmp_path):
    project = tmp_path / "project"
    (project / "shapes").mkdir(parents=True)
    (project / "helpers.py").write_text(
        "import os\ndef where(): return os.environ['SLOTYARD_NODE'], os.path.exists(__file__)\n"
    )
    (project / "shapes" / "__init__.py").touch()
    (project / "shapes" / "square.py").write_text("def area(n): return n * n\n")
    (project / "shapes" / "cube.py").write_text("from .square import area\ndef volume(n): return n * area(n)")
    # A package installed in the submitter's environment, which the nodes lack too, interpreter and all.
    interpreter, packages = make_venv(sys.executable, project / "venv", *filter(os.path.isdir, sys.path))
    (packages / "fancy.py").write_text("def f(): pass\n")
    script = """
        import fancy, helpers, shapes.square
        from slotyard import Executor

        input()
        with Executor(1, idle_timeout=60) as pool:
            for _ in range(2):
                print(*pool.submit(helpers.where).result())
                print(pool.submit(lambda: shapes.square.area(3)).result())
                import shapes.cube
                print(pool.submit(shapes.cube.volume, 3).result())
                print(repr(pool.submit(fancy.f).exception()), flush=True)
                input()
    """
    cluster.start_jobmanager(prefix=without(project), wait=False)
    with python(project, cluster.env, script, interpreter) as program:
        for name in ("early", "late"):
            for node in cluster.taskmanagers.values():
                node.stop()
            cluster.start_taskmanager(name, "--slots", 1, prefix=without(project))
            print(file=program.stdin, flush=True)
            *answers, error = [program.stdout.readline().strip() for _ in range(4)]
            assert answers == [f"{name} False", "9", "27"], program.communicate("\n\n")[1]
            for part in ("ModuleNotFoundError", "'fancy'", f"node {name}", sys.executable):
                assert part in error
        program.communicate("\n", timeout=30)
    assert program.returncode == 0
    cluster.assert_settled()


def test_stand_in_interpreter_keeps_its_own_standard_library(shared, tmp_path):
    (library := tmp_path / "library" / "encodings").mkdir(parents=True)
    (library / "aliases.py").touch()
    (library.parent / "colorsys.py").write_text("raise ImportError('from another build')")
    script = f"""
        import sys
        from slotyard import Executor

        sys.executable = "/no/such/python"
        sys.path.insert(0, {str(library.parent)!r})
        with Executor(1) as pool:
            print(pool.submit(lambda: __import__("colorsys") and sys.executable).result())
    """
    assert run_python(tmp_path, shared.env, script).stdout == f"{sys.executable}\n"


def test_no_daemon_loads_what_it_carries(shared, tmp_path):
    (tmp_path / "witness.py").write_text(
        "import os\n"
        "def loaded():\n"
        f"    with open({str(tmp_path / 'loads')!r}, 'a') as log: print(os.getpid(), file=log)\n"
        "    return Witness()\n"
        "class Witness:\n"
        "    def __reduce__(self): return loaded, ()\n"
    )
    script = """
        import os, witness
        from slotyard import Executor

        with Executor(1) as pool:
            _, runner = pool.submit(lambda value: (value, os.getpid()), witness.Witness()).result()
        assert open("loads").read().split() == [str(runner), str(os.getpid())]
    """
    run_python(tmp_path, shared.env, script)


def test_upload_gives_calls_the_projects_files_as_they_were(shared, tmp_path):
    (tmp_path / "lazy.py").write_text("VERSION = 1\n")
    (tmp_path / "data.txt").write_text("first")
    script = """
        from pathlib import Path
        from slotyard import Executor

        with Executor(1, upload=True) as pool:
            Path("lazy.py").write_text("VERSION = 2")
            Path("data.txt").write_text("second")
            print(*pool.submit(lambda: (__import__("lazy").VERSION, open("data.txt").read())).result())
    """
    assert run_python(tmp_path, shared.env, script).stdout == "1 first\n"


REPORT_VERSION = """
    import sys
    from slotyard import Client, Command, Executor

    with Client() as client, Executor(1, client=client) as pool:
        client.submit(Command(["true"], scratch=True)).wait(60)
        call = pool.submit(lambda: (sys.executable, "%d.%d" % sys.version_info[:2]))
        error = call.exception(60)
        print(*([error.reason, error] if error else call.result()))
"""


def test_calls_run_in_the_submitters_interpreter_of_another_version(shared, tmp_path, other_python):
    interpreter, minor = other_python
    assert run_python(tmp_path, shared.env, REPORT_VERSION, interpreter).stdout == f"{interpreter} {minor}\n"


def test_node_without_the_submitters_version_names_both(cluster, tmp_path, other_python):
    interpreter, minor = other_python
    cluster.start_jobmanager(wait=False)
    cluster.start_taskmanager("bare", prefix=without(interpreter.parent.parent))
    said = run_python(tmp_path, cluster.env, REPORT_VERSION, interpreter).stdout
    assert said.startswith("launch-failed")
    for part in (f"Python {minor}", f"Python {OWN_VERSION}", f"node bare lacks {interpreter}", "install"):
        assert part in said
    cluster.assert_settled()


def test_another_version_at_the_submitters_path_is_refused(shared, tmp_path, other_python):
    interpreter, minor = other_python
    script = f"    import sys; sys.executable = {str(interpreter)!r}{REPORT_VERSION}"
    said = run_python(tmp_path, shared.env, script).stdout
    assert said.startswith("launch-failed")
    assert f"pickled by Python {OWN_VERSION}, and {interpreter} is Python {minor}; install" in said
