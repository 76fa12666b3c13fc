from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    suspect_after_s: float = 5
    lost_after_s: float = 15
    doubt_s: float = 60  # The wait instead, when the silence may be our own fault.
    starving_after_s: float = 30
    kept_events: int = 10_000
    kept_revisions: int = 10
    kept_runs: int = 3  # Of each job.
    kept_one_offs: int = 1_000
    kept_for_s: float = 86_400  # Finished one-off tasks, and tasks left behind on a lost node.

    @property
    def heartbeat_s(self) -> float:
        """Leaves room for one heartbeat to be lost and the next to be late."""
        return self.suspect_after_s / 2.5
