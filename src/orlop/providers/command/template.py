"""Commands with placeholders, whose values no shell ever reads as code.

A list is run as it stands, with each value put into its word. A string goes to /bin/sh, so pipes and `&&`
work; but there a placeholder becomes a reference to a variable, and the value travels in the environment.
"""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from pathlib import PurePath

from orlop.model.errors import Invalid
from orlop.model.validation import suggestion

Command = str | tuple[str, ...]

_PIECE = re.compile(r"\{\{|\}\}|(?<!\$)\{(\w+)\}|.", re.S)
_SHELLS = {"sh", "ash", "bash", "dash", "ksh", "zsh", "su", "runuser"}
# These hold only names that have been checked, or numbers. Unquoted, they split into words and can be summed.
_SPLIT = {"nodes", "slots", "service_count"}


def variable(placeholder: str) -> str:
    return f"ORLOP_{placeholder.upper()}"


def check_command(key: str, command: Command, placeholders: Collection[str]) -> None:
    try:
        words = shlex.split(command, comments=True) if isinstance(command, str) else list(command)
    except ValueError as error:
        raise Invalid(f"{key} cannot be read: {str(error).lower()}") from None
    if not words or "\0" in "".join(command):
        raise Invalid(f"{key} has a null character" if words else f"{key} is empty")
    if isinstance(command, str) and "\xa0" in command:
        raise Invalid(f"{key} has a no-break space, which does not divide words", "Type a plain one.")
    for name in (name for word in words for name in _names(word) if name not in placeholders):
        listed = ", ".join(f"{{{each}}}" for each in placeholders) or "none"
        hint = suggestion(name, placeholders) or f"It has {listed}. For a plain brace, write two."
        raise Invalid(f"{key} has no placeholder {{{name}}}", hint)
    for name in (name for script in _scripts(words) for name in _names(script) if name not in _SPLIT):
        raise Invalid(
            f"{key} has {{{name}}} in the script of another shell, which would run the value as code",
            f'Write "${variable(name)}" there.',
        )


def arguments(command: Command, values: Mapping[str, str]) -> list[str]:
    if isinstance(command, str):
        return ["/bin/sh", "-c", "".join(_script(command))]
    return [
        part
        for word in command
        for part in (values["nodes"].split() if word == "{nodes}" else [_filled(word, values)])
    ]


def describe(command: Command, values: Mapping[str, str]) -> str:
    """For people to read, and never to be run."""
    return _filled(command if isinstance(command, str) else " ".join(command), values)


def _pieces(text: str) -> Iterator[tuple[str, str]]:
    """Each is plain text or the name of a placeholder. `}}` stands for one brace only after a `{{`."""
    doubled = 0
    for match in _PIECE.finditer(text):
        if match[0] == "{{" or (match[0] == "}}" and doubled):
            doubled += 1 if match[0] == "{{" else -1
            yield match[0][0], ""
        else:
            yield ("", match[1]) if match[1] else (match[0], "")


def _names(text: str) -> list[str]:
    return [name for _, name in _pieces(text) if name]


def _filled(text: str, values: Mapping[str, str]) -> str:
    return "".join(values[name] if name else plain for plain, name in _pieces(text))


def _script(text: str) -> Iterator[str]:
    """Were the quoting ever misjudged, a reference would be left unexpanded: no value is in this text."""
    quotes, is_escaped = [""], False  # The open quote, in each $( ) that we are inside.
    previous = ""
    for plain, name in _pieces(text):
        if name:
            yield _reference(name, quotes[-1])
        elif is_escaped:
            pass
        elif plain in ("'", '"') and quotes[-1] in ("", plain):
            quotes[-1] = "" if quotes[-1] else plain
        elif plain == "(" and (not quotes[-1] or (previous == "$" and quotes[-1] == '"')):
            quotes.append("")
        elif plain == ")" and not quotes[-1] and len(quotes) > 1:
            quotes.pop()
        is_escaped = plain == "\\" and not is_escaped and quotes[-1] != "'"
        previous = plain
        yield plain


def _reference(name: str, quote: str) -> str:
    bare = f"${{{variable(name)}}}"
    if quote == "'":
        return f"'\"{bare}\"'"
    return bare if quote or name in _SPLIT else f'"{bare}"'


def _scripts(words: list[str]) -> Iterator[str]:
    """The words that a shell, started by the command, would take for its program."""
    for index, word in enumerate(words):
        if word == "eval":
            yield from words[index + 1 :]
        elif re.fullmatch(r"-[a-z]*c[a-z]*", word) and _SHELLS & {PurePath(w).name for w in words[:index]}:
            yield from words[index + 1 : index + 2]
