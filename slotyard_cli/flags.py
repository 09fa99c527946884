"""Flags that many verbs share."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from slotyard.digits import number_in
from slotyard.errors import InvalidRequest


def _job_id(text: str) -> int:
    # Stricter than `int`, which would read Slurm's 2_5 as job 25.
    if task := re.fullmatch(r"([0-9]+)_([0-9]+)", text):
        raise typer.BadParameter(f"{text} is not a job's id; for one task, write {task[1]} --task {task[2]}")
    if not re.fullmatch(r"[0-9]{1,18}", text.strip()):
        raise typer.BadParameter(f"{text!r} is not a job's id, which is a number such as 17")
    return int(text)


def _job_or_application(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise typer.BadParameter(f"{text!r} is not the id of a job or an application")
    return text.strip()


def _job_or_pod(text: str) -> str:
    return (
        str(_job_id(text))
        if re.fullmatch(r"[0-9_]*", text.strip()) or not text.isprintable()
        else text.strip()
    )


AccessFile = Annotated[
    Path | None,
    typer.Option(
        "--access",
        metavar="FILE",
        help="The access file. [default: $SLOTYARD_ACCESS, else $SLOTYARD_HOME/access.json]",
    ),
]
Address = Annotated[
    str | None,
    typer.Option("--address", metavar="HOST:PORT,...", help="Dial these instead of the access file's."),
]
Debug = Annotated[bool, typer.Option("--debug", help="Show a traceback with an error.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JobId = Annotated[int, typer.Argument(parser=_job_id, metavar="ID", help="The job's id.", show_default=False)]
JobIds = Annotated[
    list[int], typer.Argument(parser=_job_id, metavar="ID...", help="The jobs' ids.", show_default=False)
]
JobOrApplication = Annotated[
    str,
    typer.Argument(
        parser=_job_or_application,
        metavar="ID",
        help="A job's id, an application's, or the name of a pod or a Deployment.",
        show_default=False,
    ),
]
JobOrPod = Annotated[
    str,
    typer.Argument(
        parser=_job_or_pod,
        metavar="ID",
        help="A job's id, or a pod's name for its latest job.",
        show_default=False,
    ),
]
Task = Annotated[
    str | None,
    typer.Option(
        "--task", metavar="TASK", help="Only this task: an index, STEP:INDEX, or a step of one task."
    ),
]


def job_ids(texts: Sequence[str] | None, flag: str) -> list[int]:
    """Each text is one id, or several between commas."""
    words = [word.strip() for text in texts or () for word in text.split(",")]
    for word in words:
        if not re.fullmatch(r"[0-9]{1,18}", word):
            raise InvalidRequest(f"{flag}: {word!r} is not a job's id, which is a number such as 17")
    return list(map(int, words))


def pairs(texts: Sequence[str] | None, flag: str) -> dict[str, str]:
    found = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise InvalidRequest(f"{flag}: {text!r} is not like NAME=VALUE")
        found[name] = value
    return found


def amounts(texts: Sequence[str] | None, flag: str) -> dict[str, int]:
    found = pairs(texts, flag)
    for name, value in found.items():
        if number_in(value) is None:
            raise InvalidRequest(f"{flag}: the amount of {name}, {value!r}, must be a whole number")
    return {name: int(value) for name, value in found.items()}
