"""Lists all that is public, a line for each thing. `python -m tests.public.surface` adds what is new to the
record."""

import importlib
import inspect
from pathlib import Path

import click
import msgspec

from orlop.cli import orlop
from orlop.compose.extension import SERVICE_EXTENSION, STORAGE_EXTENSION
from orlop.model.records import KINDS
from orlop.model.scaling import Scaling
from orlop.server.api import ROUTES
from orlop.server.openapi import build_document
from orlop.simulation.outcome import Comparison

RECORD = Path(__file__).with_name("surface.txt")
_LIBRARIES = ("orlop.client", "orlop.placement", "orlop.providers", "orlop.mesos")


def surface():
    lines = {*_commands(orlop, "orlop"), *_routes(), *_keys(SERVICE_EXTENSION, "key x-orlop")}
    lines |= {*_keys(STORAGE_EXTENSION, "key volume.x-orlop")}
    lines |= {
        *_fields("setting", [Scaling]),
        *_fields("json", [Comparison]),
        *_fields("stored", KINDS.values()),
    }
    return lines | {line for name in _LIBRARIES for line in _library(name)}


def _commands(command, path):
    yield f"command {path}"
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    yield from (f"command {path} argument {number}" for number in range(1, len(arguments) + 1))
    for option in command.params:
        if isinstance(option, click.Option) and not option.hidden:
            yield from (f"command {path} {flag}" for flag in (*option.opts, *option.secondary_opts))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from _commands(command.get_command(context, name), f"{path} {name}")


def _routes():
    """What `--json` prints is what the routes answer."""
    document = build_document(ROUTES)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"route {method.upper()} {path}"
            yield route
            yield from (
                f"{route} ?{p['name']}" for p in operation.get("parameters", ()) if p.get("in") == "query"
            )
    yield from _properties("json", document["components"]["schemas"])


def _fields(label, kinds):
    return _properties(label, msgspec.json.schema_components(list(kinds))[1])


def _properties(label, schemas):
    return (
        f"{label} {name}.{key}" for name, schema in schemas.items() for key in schema.get("properties", ())
    )


def _keys(shape, path):
    for key, inner in getattr(shape, "fields", {}).items():
        yield f"{path}.{key}"
        yield from _keys(inner, f"{path}.{key}")


def _library(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        thing, path = getattr(module, name), f"python {module_name}.{name}"
        yield from _callable(thing, path)
        for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
            is_ours = any(
                member in vars(kind) and kind.__module__.startswith("orlop") for kind in thing.__mro__
            )
            if is_ours and not member.startswith("_") and not inspect.ismemberdescriptor(value):
                yield from _callable(value, f"{path}.{member}")


def _callable(thing, path):
    """A parameter's place counts too, unless it can only be given by name."""
    yield path
    try:
        parameters = [p for p in inspect.signature(thing).parameters.values() if p.name != "self"]
    except (TypeError, ValueError):
        return
    for number, p in enumerate(parameters, 1):
        yield (
            f"{path}({p.name})"
            if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)
            else f"{path}({number}: {p.name})"
        )


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | surface())))
