"""The line of running servers. Each holds a node for as long as its session lasts, and the first may lead.

kazoo's own recipes never tell a leader that it has lost, and do not name the node to fence with.
"""

from contextlib import suppress

import msgspec
from kazoo.exceptions import NoNodeError

from orlop.model.servers import Member
from orlop.store.zookeeper.session import Session

FOLDER = "servers"


class Election:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.member = Member("", "")
        self._known: dict[str, Member] = {}
        self.node = ""  # Our own, as a path.

    def stand(self) -> None:
        """Takes a place at the back, unless this session has one. An earlier try's answer may be lost."""
        session = self._session
        prefix = f"{session.id & (2**64 - 1):016x}-"
        if session.path(FOLDER, prefix) in self.node:
            return
        if ours := [name for name in self._names() if name.startswith(prefix)]:
            self.node = session.path(FOLDER, ours[0])
            return
        data = msgspec.json.encode(self.member)
        self.node = session.wait(
            session.client.create_async(session.path(FOLDER, prefix), data, ephemeral=True, sequence=True)
        )

    def look(self) -> tuple[list[Member], bool]:
        """Who is in line, and whether we are first. The session is told when that next changes."""
        session, found = self._session, {}
        for name in self._names():
            path = session.path(FOLDER, name)
            with suppress(NoNodeError):
                found[path] = self._known.get(path) or msgspec.json.decode(
                    session.wait(session.client.get_async(path))[0], type=Member
                )
        self._known = found
        if self.node not in found:
            self.node = ""  # Somebody has deleted it.
        return list(found.values()), next(iter(found), None) == self.node

    def _names(self) -> list[str]:
        session = self._session
        names = session.wait(session.client.get_children_async(session.path(FOLDER), session.watch))
        return sorted(names, key=lambda name: int(name.partition("-")[2]))
