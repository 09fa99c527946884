"""The Executor in whole programs: scripts, interactive sessions, and the ways in which they end."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from textwrap import dedent

import psutil
import pytest

from slotyard import JobFailed
from tests.cluster import clean_environment
from tests.programs import python, run_python
from tests.support import is_alive, lines_of, until

ENDLESS = """
    import os, pathlib, sys, time
    from slotyard import Executor

    def endless():
        pathlib.Path("runner").write_text(f"{os.getpid()}\\n")
        time.sleep(300)

    pool = Executor(1)
    calls = [pool.submit(endless) for _ in range(3)]
    print(pool.job.id, flush=True)
    while not calls[0].running():
        time.sleep(0.01)
"""


@contextmanager
def endless_program(directory, env, ending):
    """The program, its job's id, and the runner of its first call."""
    with python(directory, env, dedent(ENDLESS) + ending) as program:
        job = int(program.stdout.readline())
        assert program.stdout.readline() == "waiting\n"
        yield program, job, int(until(lambda: lines_of(directory / "runner"))[0])


def test_script_sends_its_own_functions_and_classes(shared, tmp_path):
    script = """
        import dataclasses, enum, os
        from slotyard import Executor

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass
        class Point:
            x: int
            colour: Colour = Colour.RED

            def scaled(self):
                return self.x * SCALE

        class Negative(Exception):
            pass

        def factorial(n):
            if n < 0:
                raise Negative(n)
            return n * factorial(n - 1) if n else SCALE

        loaded = []

        def calls_so_far():
            loaded.append(None)
            return len(loaded)

        with Executor(1, env={"GREETING": "hello"}, idle_timeout=60) as pool:  # No __main__ guard.
            for SCALE in (1, 10):
                assert pool.submit(factorial, 4).result() == 24 * SCALE
            assert isinstance(pool.submit(factorial, -1).exception(), Negative)
            assert pool.submit(lambda point: Point(point.x + 1), Point(1)).result() == Point(2)
            SCALE = 100
            assert Point(1).scaled() == pool.submit(Point(1).scaled).result() == 100
            assert [pool.submit(calls_so_far).result() for _ in range(3)] == [1, 2, 3]
            assert pool.submit(os.getcwd).result() == os.getcwd()
            assert pool.submit(os.getenv, "GREETING").result() == "hello"
    """
    assert run_python(tmp_path, shared.env, script).stderr == ""


def test_functions_of_a_script_see_the_globals_that_its_initializer_sets(shared, tmp_path):
    script = """
        from slotyard import Executor

        model, tables, unit = None, {}, "m"

        def load(size):
            global model, late
            model, late, tables["size"] = size * 2, unit, size

        def lookup():
            return model

        def predict(n):
            return lookup() + n, tables["size"], late, unit

        with Executor(1, load, (21,), idle_timeout=60) as pool:
            assert list(pool.map(predict, range(2))) == [(42, 21, "m", "m"), (43, 21, "m", "m")]
            unit = "km"
            assert pool.submit(predict, 0).result() == (42, 21, "m", "km")
    """
    run_python(tmp_path, shared.env, script)


def test_interactive_session_may_redefine_a_function(shared, tmp_path):
    typed = """
        from slotyard import Executor
        pool = Executor(1)
        def step(n): return n + 1

        def twice(n): return step(step(n))

        pool.submit(twice, 0).result()
        def step(n): return n + 10

        pool.submit(twice, 0).result()
        cell = {"__name__": "__main__"}
        exec(compile("def area(r): return r * r * k\\nk = 3", "<cell 1>", "exec"), cell)
        pool.submit(cell["area"], 2).result()
        cell["k"] = 4
        pool.submit(cell["area"], 2).result()
    """
    options = {"env": shared.env, "cwd": tmp_path, "capture_output": True, "text": True, "timeout": 60}
    done = subprocess.run([sys.executable, "-i"], input=dedent(typed), **options)
    assert done.stdout.split() == ["2", "20", "12", "16"], done.stderr


def test_program_that_never_shuts_down_finishes_its_calls(shared, tmp_path):
    script = """
        import time
        from slotyard import Executor

        pool = Executor(1)
        print(pool.job.id)
        pool.submit(time.sleep, 0.3)
        pool.submit(abs, -5).add_done_callback(lambda call: print(call.result()))
    """
    done = run_python(tmp_path, shared.env, script)
    job, result = map(int, done.stdout.split())
    assert (result, done.stderr) == (5, "")
    assert shared.client().job(job).status().state == "FINISHED"


@pytest.mark.parametrize(
    "ending",
    [
        "with pool: print('waiting', flush=True); calls[0].result()",
        "print('waiting', flush=True); calls[0].result()",
        "calls[-1].add_done_callback(lambda _: print('waiting', flush=True))\n"
        "pool.shutdown(cancel_futures=True)",
    ],
    ids=["inside-with", "outside-with", "in-shutdown"],
)
def test_ctrl_c_stops_the_calls(shared, tmp_path, ending):
    with endless_program(tmp_path, shared.env, ending) as (program, job, runner):
        program.send_signal(signal.SIGINT)
        assert program.wait(30) == -signal.SIGINT
    with pytest.raises(JobFailed, match="cancelled"):
        shared.client().job(job).wait(15)
    assert not is_alive(runner)


def test_job_of_a_killed_client_ends(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from jobmanager.scheduling import call_session\ncall_session.CLIENT_GRACE = 2\n"
    )
    cluster.start_jobmanager(env={"PYTHONPATH": str(tmp_path)}, wait=False)
    cluster.start_taskmanager("node1", "--slots", 1)
    (work := tmp_path / "work").mkdir()
    with endless_program(work, cluster.env, "print('waiting', flush=True)") as (program, job, runner):
        program.kill()
    with pytest.raises(JobFailed, match="its client has been gone"):
        cluster.client().job(job).wait(60)
    assert not is_alive(runner)
    cluster.assert_settled()


def test_temporary_cluster_is_announced_and_removed(tmp_path):
    script = """
        import psutil
        from slotyard import Executor

        pool = Executor(3)
        assert list(pool.map(abs, [-1, -2])) == [1, 2]
        print(*[child.pid for child in psutil.Process().children(recursive=True)])
    """
    (temporary := tmp_path / "tmp").mkdir()
    done = run_python(tmp_path, clean_environment(SLOTYARD_HOME=tmp_path / "home", TMPDIR=temporary), script)
    assert done.stderr == "slotyard: no cluster found, so using a temporary one on this machine\n"
    assert len(done.stdout.split()) >= 4
    until(lambda: not any(is_alive(int(pid)) for pid in done.stdout.split()))
    assert not list(temporary.iterdir())


def test_temporary_cluster_ends_with_a_killed_program(tmp_path):
    env = clean_environment(SLOTYARD_HOME=tmp_path / "home", TMPDIR=tmp_path)
    with endless_program(tmp_path, env, "print('waiting', flush=True)") as (program, _, runner):
        family = [child.pid for child in psutil.Process(program.pid).children(recursive=True)]
        program.kill()
    assert runner in family
    until(lambda: not any(map(is_alive, family)))
