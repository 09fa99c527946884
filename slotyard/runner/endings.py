"""What a runner does alike at the end of a call and of a dataflow's task."""

import os
import sys
from typing import NamedTuple

from slotyard import limits
from slotyard.runner.channel import wire_text


class Description(NamedTuple):
    headline: str
    traceback: str
    """Its end."""


def describe(error: BaseException) -> Description:
    import traceback

    if type(error) is ModuleNotFoundError and "(on node " not in str(error):
        where = f"on node {os.environ.get('SLOTYARD_NODE')}, in {sys.executable}"
        error.msg = f"{error.msg} ({where}); install it there, or ship local code with upload=True"
        error.args = (error.msg,)
    described = traceback.TracebackException.from_exception(error)
    text = wire_text("".join(described.format()), sys.maxsize)[-limits.STDERR_TAIL_BYTES :]
    headline = next((line for line in described.format_exception_only() if not line.startswith(" ")), "")
    return Description(headline.strip(), text)


def flush_output() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except (AttributeError, OSError, ValueError):
        pass  # User code has closed or replaced them.
