"""The verb that keeps a streaming job's state: savepoint."""

import os
import sys
from typing import Annotated

import typer

from slotyard.client import Client, session_of, take_savepoint
from slotyard.errors import JobFailed
from slotyard_cli import wording
from slotyard_cli.flags import AccessFile, Address, Debug, JobId
from slotyard_cli.terminal import complain, outage_notice, say


def savepoint(
    job: JobId,
    directory: Annotated[
        str, typer.Argument(metavar="DIR", help="A directory that the job's nodes share.", show_default=False)
    ],
    stop: Annotated[
        bool, typer.Option("--stop", help="End the job at the savepoint, and wait until it has ended.")
    ] = False,
    access: AccessFile = None,
    address: Address = None,
    debug: Debug = False,
) -> None:
    """Save a streaming job's state in a new directory inside DIR, and print that path, for restore_from.

    Example: slotyard savepoint 17 /data/savepoints --stop
    """
    with Client(access, address=address) as client:
        session_of(client).on_outage = outage_notice(say)
        found = client.job(job)
        # The savepoint is whole however the job goes on to end, so its path comes first.
        sys.stdout.buffer.write(os.fsencode(take_savepoint(found, directory, stop)) + b"\n")
        sys.stdout.flush()
        if not stop:
            return
        try:
            found.wait()
        except JobFailed as failure:
            complain(
                "error", f"the savepoint is whole, but {wording.ending(failure.status, with_stderr=True)}"
            )
            raise typer.Exit(1) from None
    say(f"job {job} has stopped, with its output committed up to the savepoint")
