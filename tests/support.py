"""What tests share: waiting on conditions, and requiring things that a machine may lack."""

import os
import shutil
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parent.parent


def until(condition, timeout=30, what=None):
    """Polls until the condition gives a true value, and returns that value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"after {timeout} s, still waiting for {what or _source_of(condition)}")
        time.sleep(0.02)
    return value


def require(available, what):
    """Skips a test on a machine that lacks something, except in CI, which must have everything."""
    if not available:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")
    return available


def require_program(name):
    """The path of a program on PATH, or in the `.tools` environment that CI makes."""
    return require(shutil.which(name) or shutil.which(name, path=ROOT / ".tools" / "bin"), name)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []


def is_repeated(field):
    """Protobuf 6 replaces `label` with `is_repeated`."""
    return field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED


def _source_of(condition):
    code = getattr(condition, "__code__", None)
    return f"{Path(code.co_filename).name}:{code.co_firstlineno}" if code else repr(condition)
