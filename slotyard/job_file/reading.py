"""Reads a job file into a Command for each step and a JobSpec that joins them."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, cast

from slotyard import limits, yaml_nodes
from slotyard.command import Command, vertex_of
from slotyard.entries import read_entries
from slotyard.errors import InvalidRequest
from slotyard.job_file.sections import Problems, Section
from slotyard.job_file.values import OF_A_STEP, OF_EACH_TASK, OF_THE_JOB, quoted
from slotyard.options import Options, spec_from
from slotyard.wire.checks import check_spec, check_word, indexes_of
from slotyard.wire.graph_checks import Step, check_paired, check_scheduling, describe_cycle, find_cycle
from slotyard.wire.v1 import jobs_pb2 as pb
from slotyard.yaml_nodes import Node, Pairs, Scalar, YamlError, format_problem, suggest

Settings = Mapping[str, object]

_EXAMPLE: Final = "tasks: {hello: {command: echo hello}}"
_PATTERNS: Final = {"after": pb.Edge.PATTERN_ALL_TO_ALL, "after_each": pb.Edge.PATTERN_POINTWISE}
_BY_NAME: Final = ("env", "require", "resources")
_EXCLUDES: Final = {
    "scratch": ("upload", "cwd"),
    "upload": ("scratch",),
    "cwd": ("scratch",),
    "no_requeue": ("retries",),
    "retries": ("no_requeue",),
}
"""The defaults that a nearer setting replaces, since they could not go with it."""


@dataclass(slots=True)
class _Written:
    name: str
    line: int
    section: Section | None = None
    command: Command | None = None


def read_job(path: Path, given: Settings) -> tuple[pb.JobSpec, dict[str, Command]]:
    """The spec has no vertices. They are those of the commands, in order."""
    problems = Problems(str(path))
    top = Section(_document(path), {"tasks": lambda _, node: node, **OF_THE_JOB, **OF_EACH_TASK}, problems)
    steps = _steps(top, problems)
    job = _only(OF_THE_JOB, top.values)
    if len(steps) == 1 and (own := steps[0].section):
        job |= {key: value for key, value in _only(OF_THE_JOB, own.values).items() if key not in OF_A_STEP}
    job |= _only(OF_THE_JOB, given)
    defaults = _over(_only(OF_EACH_TASK, top.values), _only(OF_EACH_TASK, given))
    output_line = 0 if "output" in given else top.lines.get("output", 0)
    _make_commands(steps, {**defaults, "max_fails": job.get("max_fails")}, output_line, path, problems)
    spec = _job_spec(job, path)
    spec.edges.extend(_edges(steps, problems))
    spec.vertices.extend(pb.Vertex(name=step.name) for step in steps)
    with problems.at(top.lines.get("strategy", 0)):
        check_scheduling(spec)
    problems.raise_any()
    commands = {step.name: step.command for step in steps if step.command}
    for vertex in spec.vertices:
        vertex.MergeFrom(vertex_of(commands[vertex.name]))
    with problems.at(0):
        check_spec(spec)
    problems.raise_any()
    del spec.vertices[:]
    return spec, commands


def _document(path: Path) -> Pairs:
    try:
        documents = yaml_nodes.parse(yaml_nodes.read_text(path))
        if len(documents) > 1:
            raise YamlError(documents[1].line, "a second document starts here, and a file holds one job")
        if not documents or not isinstance(documents[0], Pairs):
            line, fault = (documents[0].line, "this is not a job file") if documents else (0, "it is empty")
            raise YamlError(line, f"{fault}\nthe shortest job file is: {_EXAMPLE}")
    except YamlError as error:
        in_a_value = re.search(r"(values are not allowed|'\{'|'<scalar>').*\ncheck the", str(error))
        hint = '\nput quotes around the whole of a value that holds ": " or {index}' if in_a_value else ""
        raise InvalidRequest(format_problem(str(path), error.line, f"{error}{hint}")) from None
    return documents[0]


def _steps(top: Section, problems: Problems) -> list[_Written]:
    node, line = top.values.get("tasks"), top.lines.get("tasks", 0)
    if not isinstance(node, Pairs) or not node.pairs:
        if node is not None or top.lacks("tasks"):
            problems.add(line, f"tasks must map each step's name to its keys, as in {_EXAMPLE}")
        return []
    if (count := len(node.pairs)) > limits.VERTICES:
        problems.add(line, f"there are {count:,} steps, and the limit is {limits.VERTICES:,}; use arrays")
        return []
    steps: dict[str, _Written] = {}
    for key, value in node.pairs:
        if first := steps.get(key.text):
            problems.add(key.line, f"step {quoted(key.text)} is repeated (first on line {first.line})")
            continue
        with problems.at(key.line):
            check_word("the step's name", key.text)
        steps[key.text] = _Written(key.text, key.line, _section(key, value, count == 1, problems))
    return list(steps.values())


def _section(key: Scalar, node: Node, is_alone: bool, problems: Problems) -> Section | None:
    name = key.text[:128]
    if not isinstance(node, Pairs):
        is_key = name in OF_A_STEP or name in OF_EACH_TASK
        advice = "indent it below its step" if is_key else "give it a command"
        problems.add(key.line, f"step {name} has no keys\n{advice}, as in {_EXAMPLE}")
        return None
    # The only step's options and the job's are the same thing.
    lifted = {each: read for each, read in OF_THE_JOB.items() if is_alone and each != "after_any"}
    section = Section(node, {**lifted, **OF_A_STEP, **OF_EACH_TASK}, problems, name)
    if section.lacks("command"):
        problems.add(key.line, f"step {name} has no command")
    return section


def _only(keys: Mapping[str, object], settings: Settings) -> dict[str, object]:
    return {key: value for key, value in settings.items() if key in keys}


def _over(defaults: Settings, nearer: Settings) -> dict[str, object]:
    replaced = {other for key, value in nearer.items() if value for other in _EXCLUDES.get(key, ())}
    merged = {key: value for key, value in defaults.items() if key not in replaced} | dict(nearer)
    for key in _BY_NAME:
        if isinstance(under := defaults.get(key), Mapping) and isinstance(own := nearer.get(key), Mapping):
            merged[key] = {**under, **own}
    return merged


def _make_commands(
    steps: Sequence[_Written], defaults: Settings, default_line: int, path: Path, problems: Problems
) -> None:
    """`default_line` is that of the default `output`, if the file gives it."""
    size, writers = 0, dict[str, str]()
    for step in steps:
        if step.section is None:
            continue
        own = _only({**OF_A_STEP, **OF_EACH_TASK}, step.section.values)
        argv, before = own.pop("command", None), len(problems)
        if isinstance(file := own.pop("each_line", None), str):
            with problems.at(step.section.lines["each_line"], f"step {step.name}: "):
                if "entries" in own:
                    raise InvalidRequest("give entries or each_line, not both")
                own["entries"] = _lines_of(file, path)
        if argv is None or not step.section.is_sound or len(problems) > before:
            continue
        settings = {key: value for key, value in _over(defaults, own).items() if key not in _PATTERNS}
        if output := settings.get("output"):
            settings["output"] = str(output).replace("{step}", step.name)
            with problems.at(step.section.lines["output"] if "output" in own else default_line or step.line):
                _claim_output(step.name, settings, writers)
        with problems.at(step.line, f"step {step.name}: "):
            # The readers have given each value the type of its keyword.
            step.command = cast(Callable[..., Command], Command)(argv, **settings)
            size += vertex_of(step.command).ByteSize()
        if size > limits.JOB_BYTES:
            problems.add(step.line, f"the job passes the limit of {limits.JOB_BYTES:,} bytes on a job's size")
            return


def _claim_output(step: str, settings: Settings, writers: dict[str, str]) -> None:
    """A task empties its file as it starts, so two steps must not have the same one."""
    output = os.path.expanduser(str(settings["output"]))
    if output == os.devnull or (settings.get("scratch") and not os.path.isabs(output)):
        return
    file = os.path.abspath(os.path.join(os.path.expanduser(str(settings.get("cwd") or "")), output))
    if (first := writers.setdefault(file, step)) != step:
        raise InvalidRequest(
            f"other steps share the output {quoted(output)} with step {first}, and could erase its files\n"
            'put {step} in it, as in "logs/{step}-{index}.log"'
        )


def _lines_of(file: str, job_file: Path) -> list[str]:
    if "\0" in file:
        raise InvalidRequest("each_line holds a NUL character, which no path can")
    if not os.path.exists(file := os.path.expanduser(file)) and os.path.exists(job_file.parent / file):
        raise InvalidRequest(
            f"there is no {file} here: paths start from the current directory, not from the job file's\n"
            f"run from {job_file.parent}, or write {job_file.parent / file}"
        )
    return read_entries(file)


def _job_spec(job: Settings, path: Path) -> pb.JobSpec:
    spec = spec_from(cast(Options, _only(Options.__annotations__, job)))
    del spec.vertices[:]
    spec.name = spec.name or "".join(filter(str.isprintable, path.stem))
    spec.scheduler, spec.strategy = str(job.get("scheduler") or ""), str(job.get("strategy") or "")
    return spec


def _edges(steps: Sequence[_Written], problems: Problems) -> list[pb.Edge]:
    numbers = {step.name: number for number, step in enumerate(steps)}
    shapes = {step.name: _shape(step.name, step.command) for step in steps if step.command}
    edges, lines = [], dict[tuple[int, int], int]()
    for consumer, step in enumerate(steps):
        for key, word in _awaited(step):
            with problems.at(word.line):
                if (producer := numbers.get(word.text)) is None:
                    raise InvalidRequest(_unknown_step(step.name, word.text, list(numbers)))
                if (producer, consumer) in lines:
                    raise InvalidRequest(f"step {step.name} waits for {word.text} twice; keep one")
                lines[producer, consumer] = word.line
                edges.append(pb.Edge(producer=producer, consumer=consumer, pattern=_PATTERNS[key]))
                if key == "after_each" and word.text in shapes and step.name in shapes:
                    check_paired(shapes[word.text], shapes[step.name])
    while cycle := find_cycle(lines):
        line = lines.pop((cycle[1 % len(cycle)], cycle[0]))
        problems.add(line, describe_cycle([steps[number].name for number in cycle]))
        # Other cycles through these steps may well have the same cause.
        lines = {edge: line for edge, line in lines.items() if edge[1] not in cycle}
    return edges


def _shape(name: str, command: Command) -> Step:
    return Step(name, vertex_of(command), indexes_of(vertex_of(command)))


def _awaited(step: _Written) -> list[tuple[str, Scalar]]:
    values = step.section.values if step.section else {}
    return [(key, word) for key in _PATTERNS for word in cast(list[Scalar], values.get(key) or [])]


def _unknown_step(step: str, name: str, names: list[str]) -> str:
    unknown = f"step {step} waits for {quoted(name)}, which is not a step"
    others = [each for each in names if each != step]
    if name.isdecimal():
        return f"{unknown}\nto wait for job {name[:20]}, put after at the top of the file, or use --after"
    return unknown + (suggest(name[:128], others) or f"\nthe steps are: {', '.join(names[:20])}")
