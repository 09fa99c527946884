"""Runs a user's Python script as a process of its own."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from textwrap import dedent


@contextmanager
def python(directory, env, source, interpreter=sys.executable):
    """The running script `main.py`, which is killed on the way out."""
    (directory / "main.py").write_text(dedent(source))
    # A test run in the background ignores SIGINT, and its children would too.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([interpreter, "main.py"], cwd=directory, env=env, text=True, **pipes) as program:
        signal.signal(signal.SIGINT, previous)
        try:
            yield program
        finally:
            program.kill()


def run_python(directory, env, source, interpreter=sys.executable):
    """Runs a script, which must succeed."""
    with python(directory, env, source, interpreter) as program:
        stdout, stderr = program.communicate(timeout=90)
    assert program.returncode == 0, stderr
    return subprocess.CompletedProcess(program.args, 0, stdout, stderr)
