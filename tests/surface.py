"""Lists the public surface, one promise a line. `python -m tests.surface` rewrites tests/surface.txt."""

import ast
import dataclasses
import inspect
import pkgutil
import textwrap
import typing
from functools import cache
from importlib import import_module
from pathlib import Path

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from typer.main import get_command

import slotyard
from jobmanager.core.explain import WaitReason
from jobmanager.web.routes import ROUTES
from slotyard.states import JobState, Reason, TaskState
from slotyard.wire import v1
from slotyard_cli.main import build
from slotyard_cli.verbs import VERBS
from tests.support import is_repeated

LISTING = Path(__file__).with_name("surface.txt")
HEADING = """\
# What users may rely on. After a release, lines may be added but never changed or removed.
# To rewrite it: python -m tests.surface
"""

_INTERNAL_SERVICES = {"Allocations", "Backups", "Calls", "Data", "Shim", "TaskManagers", "Terminals"}
_INTERNAL_PARTS = {
    "Jobs/ListCollected",
    "Command.terminal",
    "JobSpec.dataflow",
    "Vertex.calls",
    "Vertex.operators",
}
"""Of public services. Only Slotyard's own clients use them."""
_MADE_BY_USERS = {
    *("AsyncClient", "Client", "Command", "Executor", "Flow", "JobFile", "LocalCluster"),
    *("ExponentialDelay", "FailureRate", "FixedDelay"),
}
_JSON = {
    "access create": ["slotyard_cli.admitting:create", "slotyard_cli.admitting:_as_json"],
    "access list": ["slotyard_cli.admitting:_as_json"],
    "access revoke": ["slotyard_cli.admitting:revoke", "slotyard_cli.admitting:_as_json"],
    "access whoami": ["slotyard_cli.admitting:_as_json"],
    "apply": ["slotyard_cli.applying:_Applied"],
    "apps": ["slotyard:ApplicationStatus"],
    "audit": ["slotyard_cli.admitting:audit"],
    "config apply": ["slotyard_cli.configuring:apply", "jobmanager.config.problems:Problem"],
    "config check": ["slotyard_cli.configuring:check", "jobmanager.config.problems:Problem"],
    "config show": ["slotyard_cli.configuring:show"],
    "dashboard": ["slotyard_cli.browsing:dashboard"],
    "doctor": ["slotyard_cli.diagnosing:doctor", "slotyard_cli.checkup.findings:Finding"],
    "jobs": ["slotyard:JobStatus"],
    "nodes": ["slotyard:NodeStatus"],
    "pods": ["slotyard_cli.applying:_Pod"],
    "providers": ["slotyard_cli.pools:_as_json"],
    "queues": ["slotyard:QueueStatus"],
    "resize": ["slotyard:Allocation"],
    "retry": ["slotyard:JobStatus"],
    "simulate": [
        "slotyard_cli.replays:_print_job_objects",
        "jobmanager.simulation.measures:Measures",
        "slotyard_cli.replays:compare_packing",
    ],
    "status": ["slotyard:JobStatus", "slotyard:ApplicationStatus"],
    "tasks": ["slotyard:TaskStatus"],
    "usage": ["slotyard:UsageRow"],
    "wait": ["slotyard:JobStatus"],
    "why": ["slotyard:Explanation"],
}
"""For each verb with `--json`: the dataclasses that it prints, and the functions that spell out its keys."""


def listing():
    sections = [_python(), _command_line(), _json(), _values(), _rpcs(), _routes()]
    return HEADING + "".join("\n" + "\n".join(dict.fromkeys(lines)) + "\n" for lines in sections)


def members(kind):
    """Its public names, less those that it only inherits from the standard library."""
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("slotyard"):
            names |= {*vars(base), *inspect.get_annotations(base), *_assigned_in(vars(base).get("__init__"))}
    return sorted(name for name in names if not name.startswith("_"))


def parameters(function):
    """Those that a caller passes, with `**options` spelt out."""
    found = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.VAR_KEYWORD and typing.get_origin(each.annotation) is typing.Unpack:
            keywords = typing.get_args(each.annotation)[0].__annotations__
            found += [inspect.Parameter(name, each.KEYWORD_ONLY, default=None) for name in keywords]
        elif each.name != "self":
            found.append(each.replace(annotation=each.empty))
    return found


@cache
def commands():
    """By verb, or by verb and sub-verb, as in "access create"."""
    found = {}
    for verb in sorted(VERBS):
        command = get_command(build(verb)).commands[verb]
        below = getattr(command, "commands", {})
        found |= {f"{verb} {name}": below[name] for name in sorted(below)} or {verb: command}
    return found


def flags(command):
    shown = [param for param in command.params if not getattr(param, "hidden", False)]
    return {flag: param for param in shown for flag in (*param.opts, *param.secondary_opts) if flag[0] == "-"}


def json_fields(verb):
    """Nested ones are dotted, as in "allocations.node"."""
    return {field for source in _sources_of(verb) for field in _fields_from(source)}


def _python():
    for name in sorted(slotyard.__all__):
        kind = getattr(slotyard, name)
        bases = [base.__name__ for base in kind.__bases__ if issubclass(base, BaseException | tuple)]
        yield f"python {name}" + (f" derives from {', '.join(bases)}" if bases else "")
        if name in _MADE_BY_USERS:
            yield from _call(name, kind)
        for protocol in ("__enter__", "__aenter__"):
            if hasattr(kind, protocol):
                yield f"python {name}.{protocol}"
        if issubclass(kind, tuple):
            yield f"python {name} unpacks as {', '.join(kind._fields)}"
        for member in sorted({*members(kind), *(_fields_in(kind) if dataclasses.is_dataclass(kind) else ())}):
            if inspect.isfunction(value := getattr(kind, member, None)):
                yield from _call(f"{name}.{member}", value)
            else:
                yield f"python {name}.{member}"


def _call(name, function):
    """A keyword has a line of its own, since its place does not matter and adding one breaks nobody."""
    every = parameters(function)
    keywords = [each for each in every if each.kind is each.KEYWORD_ONLY]
    ordered = inspect.Signature([each for each in every if each.kind is not each.KEYWORD_ONLY])
    yield f"python {name}{ordered}" + " async" * inspect.iscoroutinefunction(function)
    for each in sorted(keywords, key=lambda each: each.name):
        yield f"python {name}(*, {each})"


def _command_line():
    yield from (f"cli {flag}" for flag in sorted(flags(get_command(build(None)))))
    for verb, command in commands().items():
        arguments = [
            ("ARGUMENT" if param.required else "[ARGUMENT]") + "..." * (param.nargs != 1)
            for param in command.params
            if param.param_type_name == "argument"
        ]
        yield " ".join(["cli", verb, *arguments])
        for flag, param in sorted(flags(command).items()):
            yield f"cli {verb} {flag}" + " VALUE" * (not param.is_flag) + " (required)" * param.required
            if param.envvar:
                yield f"cli {verb} ${param.envvar}"


def _json():
    for verb, command in commands().items():
        for source in _sources_of(verb) if "--json" in flags(command) else ():
            if source.startswith("slotyard:"):
                yield f"json {verb}: the fields of {source.removeprefix('slotyard:')}"
            else:
                yield from (f"json {verb}: {field}" for field in sorted(_fields_from(source)))


def _sources_of(verb):
    assert verb in _JSON, f"`{verb}` takes --json: add what it prints to _JSON in tests/surface.py"
    return _JSON[verb]


def _fields_from(name):
    source = pkgutil.resolve_name(name)
    fields = set(_fields_in(source) if dataclasses.is_dataclass(source) else _keys_in(source))
    assert fields, f"{name} names no field"
    return fields


def _values():
    for what, values in (("job state", JobState), ("task state", TaskState), ("task reason", Reason)):
        yield from (f"value {what}: {value}" for value in sorted(values))
    yield from (f"value why reason: {value}" for value in sorted(typing.get_args(WaitReason)))


def _rpcs():
    pending = []
    for module in sorted(each.name for each in pkgutil.iter_modules(v1.__path__)):
        if not module.endswith("_pb2"):
            continue
        file = import_module(f"{v1.__name__}.{module}").DESCRIPTOR
        for service in FileDescriptorProto.FromString(file.serialized_pb).service:
            for method in service.method:
                if service.name in _INTERNAL_SERVICES or f"{service.name}/{method.name}" in _INTERNAL_PARTS:
                    continue
                request, response = method.input_type[1:], method.output_type[1:]
                yield (
                    f"rpc {file.package}.{service.name}/{method.name}"
                    f"({'stream ' * method.client_streaming}{_short(request)})"
                    f" -> {'stream ' * method.server_streaming}{_short(response)}"
                )
                pending += map(file.pool.FindMessageTypeByName, (request, response))
    yield from _messages(pending)


def _messages(pending):
    """The fields of these messages, and of all that they contain."""
    lines = {}
    while pending:
        message = pending.pop()
        if message.full_name in lines or message.full_name.startswith("google."):
            continue
        own = lines[message.full_name] = []
        for field in sorted(message.fields, key=lambda field: field.number):
            if _short(field.full_name) in _INTERNAL_PARTS:
                continue
            own.append(f"field {_short(field.full_name)} = {field.number}: {_type_of(field)}")
            held = field.message_type.fields_by_name["value"] if _is_map(field) else field
            if held.message_type:
                pending.append(held.message_type)
            elif enum := held.enum_type:
                name = _short(enum.full_name)
                lines[enum.full_name] = [f"enum {name}.{each.name} = {each.number}" for each in enum.values]
    return [line for name in sorted(lines) for line in lines[name]]


def _type_of(field):
    if _is_map(field):
        return f"map<{', '.join(map(_type_of, field.message_type.fields))}>"
    named = field.message_type or field.enum_type
    name = _short(named.full_name) if named else FieldDescriptorProto.Type.Name(field.type)[5:].lower()
    return "repeated " * is_repeated(field) + name


def _is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _short(name):
    return name.removeprefix("slotyard.v1.")


def _routes():
    return sorted(f"http {each.method} {each.path}" for each in ROUTES if not each.path.startswith("/ui/"))


def _fields_in(kind, prefix=""):
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            yield prefix + field.name
            yield from _fields_in(hints[field.name], f"{prefix}{field.name}.")
    for inner in typing.get_args(kind):
        yield from _fields_in(inner, prefix)


def _keys_in(function):
    """Those of its dictionary displays, and the strings that it assigns to `names`."""
    for node in _nodes_of(function):
        match node:
            case ast.Dict(keys=keys) | ast.Assign([ast.Name("names")], ast.Tuple(keys)):
                yield from (key.value for key in keys if isinstance(key, ast.Constant))


def _assigned_in(initializer):
    if not inspect.isfunction(initializer) or initializer.__code__.co_filename.startswith("<"):
        return
    for node in _nodes_of(initializer):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def _nodes_of(function):
    return ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))


if __name__ == "__main__":
    LISTING.write_text(listing())
