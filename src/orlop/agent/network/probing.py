"""Pings other nodes through the tunnel."""

import asyncio
import os
import socket
import struct
from collections.abc import Mapping
from contextlib import suppress

_ROUNDS = 4
_ROUND_S = 0.5
_HEADERS_BYTES = 28
_IP_MTU_DISCOVER, _IP_PMTUDISC_DO = 10, 2


async def find_silent(sizes: Mapping[str, int]) -> set[str]:
    """The addresses that do not answer a packet of the size that is given for each."""
    loop, tag, silent = asyncio.get_running_loop(), os.urandom(8), set(sizes)
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as probe:
        probe.setblocking(False)
        probe.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _IP_PMTUDISC_DO)
        for _ in range(_ROUNDS):
            for address in silent:
                with suppress(OSError):
                    probe.sendto(_echo(tag.ljust(sizes[address] - _HEADERS_BYTES, b".")), (address, 0))
            with suppress(TimeoutError):
                async with asyncio.timeout(_ROUND_S):
                    while silent:
                        packet, (source, _) = await loop.sock_recvfrom(probe, 2**16)
                        if packet[20:21] == b"\0" and packet[28:].startswith(tag):
                            silent.discard(source)
    return silent


def _echo(payload: bytes) -> bytes:
    message = struct.pack("!BBHHH", 8, 0, 0, 0, 0) + payload
    total = sum(word for (word,) in struct.iter_unpack("!H", message + b"\0" * (len(message) % 2)))
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return message[:2] + struct.pack("!H", ~total & 0xFFFF) + message[4:]
