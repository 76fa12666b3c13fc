"""Reads what a handler takes and gives from the handler itself, so that there is no second list to go stale.

- Its body is the type that it passes to `call.body`.
- Its query is what it, or any function or class of its module that it names, asks `call` for.
- Its answer is its return annotation. For `msgspec.Raw`, that of the command that it gives to `call.write`.

Where that is not enough, the return annotation is `Annotated` with a type, or with `Streams`.
"""

import ast
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Annotated, Any, get_args, get_origin

import msgspec

from orlop.server.routing import Handler, Streams

_QUERY_KINDS = {"text": "string", "flag": "boolean", "number": "number", "getall": "array"}

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass
class Signature:
    body: Any = None
    query: dict[str, str] = field(default_factory=dict)  # The JSON type of each parameter.
    answer: Any = Any
    streams: Streams = field(default_factory=Streams)
    is_idempotent: bool = False  # It honours Idempotency-Key.


def signature_of(handler: Handler) -> Signature:
    module, found = sys.modules[handler.__module__], Signature()
    own = _definitions(module)[handler.__name__]
    command = None
    for method, arguments in _calls(module, own, set()):
        if method == "body":
            found.body = _evaluate(module, arguments[0])
        elif method == "write":
            command, found.is_idempotent = arguments[0], True
        elif method == "wait_for_change":
            found.query |= {"after": "number", "wait": "number"}
        elif method in _QUERY_KINDS and isinstance(name := arguments[0], ast.Constant):
            found.query[str(name.value)] = _QUERY_KINDS[method]
    found.answer = inspect.signature(handler).return_annotation
    if get_origin(found.answer) is Annotated:
        said = get_args(found.answer)[1]
        found.answer, found.streams = (said.item, said) if isinstance(said, Streams) else (said, Streams())
    elif found.answer is msgspec.Raw and command:
        found.answer = _result_of(module, own, command)
    return found


@cache
def _definitions(module: ModuleType) -> dict[str, Definition]:
    tree = ast.parse(inspect.getsource(module))
    return {node.name: node for node in tree.body if isinstance(node, Definition)}


def _calls(module: ModuleType, start: Definition, seen: set[str]) -> Iterator[tuple[str, list[ast.expr]]]:
    """The methods of `call` that are used, with their arguments."""
    seen.add(start.name)
    for node in ast.walk(start):
        match node:
            case ast.Call(ast.Attribute(owner, method), [_, *_] as arguments):
                if ast.unparse(owner).endswith(("call", "call.request.query")):
                    yield method, arguments
            case ast.Call(ast.Name(name)) if name in _definitions(module) and name not in seen:
                yield from _calls(module, _definitions(module)[name], seen)


def _result_of(module: ModuleType, handler: Definition, command: ast.expr) -> Any:
    """`msgspec.Raw` if it cannot be told."""
    inner = {node.name: node.returns for node in ast.walk(handler) if isinstance(node, ast.FunctionDef)}
    match command:
        case ast.Name(name) if returns := inner.get(name):
            return _evaluate(module, returns)
        case ast.Lambda(body=ast.Call(function)) if ast.unparse(function) == "state.record":
            return None
        case ast.Lambda(body=ast.Call(ast.Attribute(ast.Name(name)) | ast.Name(name) as function)):
            if name in vars(module):
                return inspect.signature(_evaluate(module, function), eval_str=True).return_annotation
    return msgspec.Raw


def _evaluate(module: ModuleType, name: ast.expr) -> Any:
    """Only ever a name or an annotation, from our own source."""
    return eval(ast.unparse(name), vars(module))
