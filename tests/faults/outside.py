"""What hooks act on. A call that fails, or whose server dies, may have its effect all the same."""

from orlop.model.hooks import HookSpec
from orlop.model.records import Content, TaskHook

TIMEOUT_S = 5


def hook(name, order=100, after_start=False):
    spec = HookSpec(("true",), order=order, timeout_s=TIMEOUT_S, after_start=after_start)
    return TaskHook(name, spec, Content("", b""))


class Outside:
    def __init__(self, run):
        self._run = run
        self.down_until = 0.0

    def call_hook(self, leader, call):
        run, random = self._run, self._run.random
        hangs = run.strikes("hook times out")
        fails = hangs or self.down_until > run.clock.now or run.strikes("hook fails")
        duration_s = TIMEOUT_S if hangs else random.choice([0.05, 0.3, 3])
        if not fails or random.random() < 0.5:
            run.clock.after(random.uniform(0, duration_s), run.hook_acted, call)
        return duration_s, "as scripted" if fails else ""
