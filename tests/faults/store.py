"""A store whose commits take time, and fail in each way that the real ones can."""

import msgspec

from orlop.model.records import KINDS
from tests.faults.clock import Violation

_DECODERS = {kind: msgspec.msgpack.Decoder(kind) for kind in KINDS.values()}


class Store:
    def __init__(self, run):
        self._run = run
        self.tables = {kind: {} for kind in KINDS.values()}
        self.epoch = self.sequence = 0
        self.full_until = 0.0

    def records(self):
        """In the order of a real store, which is not the order in which they were made."""
        return [table[key] for table in self.tables.values() for key in sorted(table)]

    def lead(self):
        """Begins an epoch. What is loaded has been through the real encoding."""
        self.epoch += 1
        for kind, table in self.tables.items():
            for key, record in table.items():
                table[key] = _DECODERS[kind].decode(msgspec.msgpack.encode(record))
                if table[key] != record:
                    raise Violation("writes", f"{record} is loaded as {table[key]}")
        return self.epoch

    def commit(self, leader, plan, answer):
        """`answer` gets `stored`, `refused`, `unknown` or `fenced`."""
        self._run.clock.after(self._delay(), self._arrive, leader, plan, answer)

    def _delay(self):
        run = self._run
        return run.random.uniform(0.5, 4) if run.strikes("slow commit") else run.random.uniform(0.002, 0.04)

    def _arrive(self, leader, plan, answer):
        run = self._run
        if leader.epoch != self.epoch:
            outcome = "fenced"
            run.note("fenced commit")
        elif run.clock.now < self.full_until or run.strikes("refused commit"):
            outcome = "refused"
        elif run.strikes("unknown outcome, not stored"):
            outcome = "unknown"
        else:
            self._apply(leader, plan)
            outcome = "unknown" if run.strikes("unknown outcome, stored") else "stored"
            if run.strikes("crash after commit"):
                leader.end()
        run.clock.after(self._delay(), answer, outcome)

    def _apply(self, leader, plan):
        if plan.sequence != self.sequence + 1:
            raise Violation("writes", f"commit {plan.sequence} follows commit {self.sequence}")
        self.sequence = plan.sequence
        for kind, key, _, after in plan.changes:
            if after is None:
                del self.tables[kind][key]
            else:
                self.tables[kind][key] = after
        self._run.stored(leader.control.state, plan)
