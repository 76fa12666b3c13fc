"""Orlop's own keys, under `x-orlop`. They are public, so a key that is released stays."""

import re
from typing import Any

from orlop.compose.problems import Place
from orlop.compose.shapes import List, Reader, Record, Shape, Table, Text, shown_empty
from orlop.compose.syntax import Node
from orlop.compose.tree import Map, Seq
from orlop.compose.values import Boolean, Duration, Integer, LocalPath, Number, Size, one_of


class _Names(List):
    def merge(self, base: Seq, over: Seq) -> Seq:
        # An override that names a pool means that pool, and not that one as well.
        return over


class _OrSwitch(Shape):
    """A value, or just `true` for the obvious one."""

    shown_empty = True

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self.what = f"true or {shape.what}"

    def read(self, node: Node, at: Place, reader: Reader) -> Any:
        shape = Boolean() if node.value in ("true", "false") or isinstance(node.value, bool) else self._shape
        return shape.read(node, at, reader)


class _Amount(Number):
    def read(self, node: Node, at: Place, reader: Reader) -> float:
        if isinstance(node.value, str) and node.value[-1:].isalpha() and node.value[:1].isdigit():
            if at.key.endswith(".cpu"):
                return super().read(node, at, reader)  # Or 500m would be half a billion cores.
            return float(Size().read(node, at, reader))
        return super().read(node, at, reader)

    def show(self, value: float, as_yaml: bool) -> float:
        return int(value) if value.is_integer() else value


class _Percentage(Number):
    what = "a percentage such as 70%"

    def read(self, node: Node, at: Place, reader: Reader) -> Any:
        # A bare 70 could as well be meant for 0.7, or for cores.
        if not (isinstance(node.value, str) and (found := _PERCENTAGE.fullmatch(node.value))):
            raise self.mismatch(node, "Write it with its sign.")
        return float(found[1])

    def show(self, value: float, as_yaml: bool) -> Any:
        return f"{value:g}%"


_PERCENTAGE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?%", re.A)


class _Asset(Record):
    def merge(self, base: Map, over: Map) -> Map:
        # Another file has another checksum.
        return over if "source" in over else super().merge(base, over)


_NAMES = _Names(Text(loose=True), identity=str, single=True)
_SWITCH = shown_empty(Boolean())
_PORT = Integer(1, 65535)
_ASSET = _Asset(
    {"source": LocalPath(or_remote=True), "checksum": Text()},
    required=("source",),
    short=lambda source: {"source": source},
)

SERVICE_EXTENSION = Record(
    {
        "driver": Text(),
        "strategy": Text(),
        "pools": _NAMES,
        "nodes": _NAMES,
        "target": Text(loose=True),
        "target_fallback": _SWITCH,
        "constraints": List(Text(), identity=str, single=True),
        "spread": _NAMES,
        "affinity": _NAMES,
        "anti_affinity": _NAMES,
        "priority": Integer(-(2**31), 2**31 - 1),
        "preemptible": _SWITCH,
        "gang": _OrSwitch(Text()),
        "never_twice": _SWITCH,
        "resources": Table(_Amount()),
        "healthcheck": Record(
            {
                "http": Text(),
                "tcp": _OrSwitch(_PORT),
                "port": _PORT,
                "interval": Duration(),
                "timeout": Duration(),
                "retries": Integer(0),
                "start_period": Duration(),
                "start_interval": Duration(),
            }
        ),
        "schedule": Record(
            {"cron": Text(), "time_zone": Text(), "overlap": one_of("skip", "queue", "replace", "allow")},
            required=("cron",),
            short=lambda cron: {"cron": cron},
        ),
        "max_concurrent": Integer(0),
        "time_limit": Duration(),
        "vm": Record(
            {
                "image": _ASSET,
                "kernel": _ASSET,
                "initrd": _ASSET,
                "cmdline": Text(),
                "disk_size": Size(),
                "user_data": Text(),
            }
        ),
        "autoscale": Record(
            {
                "min": Integer(1),
                "max": Integer(1),
                "cpu": _Percentage(),
                "memory": _Percentage(),
                "window": Duration(),
            },
            required=("max",),
        ),
    }
)

STORAGE_EXTENSION = Record({"shared": _SWITCH, "size": Size()})


def extension_of(service: Map) -> Map:
    """A service's own keys, laid over those under `deploy`."""
    return SERVICE_EXTENSION.merge(service.map("deploy", "x-orlop"), service.map("x-orlop"))
