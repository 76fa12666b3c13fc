"""Swarm's templates, such as {{.Task.Slot}}, in a task's environment, host name and mount sources."""

import re
from collections.abc import Mapping

FIELDS = (
    ".Service.ID",
    ".Service.Name",
    ".Node.ID",
    ".Node.Hostname",
    ".Node.Platform.OS",
    ".Node.Platform.Architecture",
    ".Task.ID",
    ".Task.Name",
    ".Task.Slot",
)

_TEMPLATE = re.compile(r'\{\{\s*(?:(\.[A-Za-z.]+)|index\s+\.Service\.Labels\s+"([^"]*)")\s*\}\}')


def expand(text: str, values: Mapping[str, str], labels: Mapping[str, str]) -> str:
    """Braces that name none of `values` stay, since programs take templates of their own in variables."""
    if "{{" not in text:
        return text

    def value(match: re.Match[str]) -> str:
        return values.get(match[1], match[0]) if match[1] else labels.get(match[2], "")

    return _TEMPLATE.sub(value, text)
