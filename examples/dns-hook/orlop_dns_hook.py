"""Registers SERVICE-SLOT.APP.ZONE with a DNS server, by RFC 2136 updates signed with TSIG.

Settings: `server` (an IP address), `zone`, `key_name` and `key` (in Base64), and optionally `port` (53),
`algorithm` (hmac-sha256) and `ttl` (300).

Calls may be repeated, and during an update two tasks share a name. So each task leaves a TXT record with its
run and its address, and the name's address records are always worked out afresh from those.
"""

import re
from hashlib import sha256
from typing import Any

import dns.inet
import dns.message
import dns.name
import dns.query
import dns.rcode
import dns.rdatatype
import dns.tsig
import dns.update

_MARK = "orlop"
_TRIES = 5


class Zone:
    def __init__(self, settings: dict[str, str]) -> None:
        if missing := [key for key in ("server", "zone", "key_name", "key") if key not in settings]:
            raise ValueError(f"the hook needs these settings: {', '.join(missing)}")
        self.name = dns.name.from_text(settings["zone"])
        self.ttl = int(settings.get("ttl", 300))
        self.key = dns.tsig.Key(
            settings["key_name"], settings["key"], settings.get("algorithm", "hmac-sha256")
        )
        self._server, self._port = settings["server"], int(settings.get("port", 53))

    def send(self, message: dns.message.Message, *also_fine: dns.rcode.Rcode) -> dns.message.Message:
        message.use_tsig(self.key)
        answer = dns.query.tcp(message, self._server, port=self._port)
        if answer.rcode() not in (dns.rcode.NOERROR, *also_fine):
            raise RuntimeError(f"the DNS server answered {dns.rcode.to_text(answer.rcode())}")
        return answer

    def texts(self, name: dns.name.Name) -> list[Any]:
        answer = self.send(dns.message.make_query(name, "TXT"), dns.rcode.NXDOMAIN)
        return [
            record for records in answer.answer if records.rdtype == dns.rdatatype.TXT for record in records
        ]


def handle(call: dict[str, Any]) -> None:
    zone, task = Zone(call["settings"]), call["task"]
    labels = _label(f"{task['service']}-{task['slot'] or task['node']}"), _label(task["app"])
    name = dns.name.Name(labels) + zone.name
    # A guest's address is known from the outset. For other tasks, the create call only reserves the name.
    address = {"create": task["ip"], "start": task["ip"] or task["node_ip"], "destroy": None}[call["event"]]
    if not any(_update(zone, name, call["run"], address) for _ in range(_TRIES)):
        raise RuntimeError(f"{name} has records that are not Orlop's")


def _label(text: str) -> bytes:
    """Names that must be altered to fit get a digest, so that no two of them come out alike."""
    plain = re.sub("[^a-z0-9]+", "-", text.lower()).strip("-")
    is_intact = plain == text and len(plain) <= 63
    return (plain if is_intact else f"{plain[:54] or 'x'}-{sha256(text.encode()).hexdigest()[:8]}").encode()


def _update(zone: Zone, name: dns.name.Name, run: str, address: str | None) -> bool:
    """Sets or, with None, withdraws one task's claim. False if the name was not as it had been read."""
    texts = zone.texts(name)
    ours = [text for text in texts if len(text.strings) == 3 and text.strings[0] == _MARK.encode()]
    claims = {text.strings[1].decode(): text.strings[2].decode() for text in ours}
    if address is None and run not in claims:
        return True
    claims.pop(run, None)
    if address is not None:
        claims[run] = address
    update = dns.update.UpdateMessage(zone.name)
    if ours:
        update.present(name, *texts)
        update.delete(name, *ours)
    else:
        update.absent(name)
    update.delete(name, "A")
    update.delete(name, "AAAA")
    for claimant, claimed in claims.items():
        update.add(name, zone.ttl, "TXT", f'"{_MARK}" "{claimant}" "{claimed if _kind(claimed) else ""}"')
        if kind := _kind(claimed):
            update.add(name, zone.ttl, kind, claimed)
    return zone.send(update, dns.rcode.NXRRSET, dns.rcode.YXDOMAIN).rcode() == dns.rcode.NOERROR


def _kind(address: str) -> str:
    return "" if not dns.inet.is_address(address) else "AAAA" if ":" in address else "A"
