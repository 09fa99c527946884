"""Passes plain arguments to a verb without Typer's validation, which loads Pydantic: 100 ms of a 300 ms run.

Defaults, flags, text, paths, whole numbers in range and what has a parser need none. It also saves a daemon
10 MiB. All else, and so every mistake, is left to Typer.
"""

from collections.abc import Callable
from functools import partial
from math import inf
from pathlib import Path
from typing import Final, get_args, get_type_hints

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption
from typer.models import ParameterInfo

from slotyard.digits import number_in

_APPLIES: Final = hasattr(TyperOption, "get_runtime_param") and typer.__version__.startswith(
    ("0.2", "0.30.", "0.31.")
)
"""Older releases have no Pydantic. This reaches into Typer, so newer ones are left alone."""


def spare_validation(command: object) -> None:
    if not _APPLIES or not isinstance(command, TyperCommand | TyperGroup):
        return
    for below in getattr(command, "commands", {}).values():
        spare_validation(below)
    vars(command)["get_help_option"] = partial(_help_option, command.get_help_option)
    if command.callback is None:
        return
    hints = get_type_hints(command.callback, include_extras=True)
    for parameter in command.params:
        if isinstance(parameter, TyperArgument | TyperOption):
            convert = _converter(hints.get(parameter.name or ""))
            vars(parameter)["process_value"] = partial(_process, parameter, convert, parameter.process_value)


def _help_option(make: Callable[..., TyperOption | None], context: object) -> TyperOption | None:
    """Typer adds it only as it parses, and validates even its absence."""
    if (option := make(context)) and "process_value" not in vars(option):
        validate = option.process_value
        vars(option)["process_value"] = lambda ctx, value: None if value is None else validate(ctx, value)
    return option


def _converter(hint: object) -> Callable[[str], object] | None:
    kind, *notes = get_args(hint) or (None,)
    for note in notes:
        if isinstance(note, ParameterInfo) and note.parser:
            return note.parser if note.min is None and note.max is None else None
    if kind in (int, int | None):
        return partial(_whole_number, next((each for each in notes if isinstance(each, ParameterInfo)), None))
    if kind in (Path, Path | None):
        return Path
    return str if kind in (str, str | None, list[str], list[str] | None) else None


def _whole_number(info: ParameterInfo | None, text: str) -> int | None:
    least, most = (info.min, info.max) if info else (None, None)
    if (number := number_in(text)) is None:
        return None
    return number if (least or 0) <= number <= (inf if most is None else most) else None


def _process(
    parameter: TyperArgument | TyperOption,
    convert: Callable[[str], object] | None,
    validate: Callable[..., object],
    context: object,
    value: object,
) -> object:
    if parameter.callback is None:
        if not parameter.required and value is parameter.default and isinstance(value, int | float | None):
            return value
        if isinstance(value, bool):
            return value
        single = isinstance(value, str) and parameter.nargs == 1 and not parameter.multiple
        if convert and single and (converted := convert(str(value))) is not None:
            return converted
        if convert and isinstance(value, list | tuple) and value:
            return [convert(each) for each in value]
    return validate(context, value)
