"""Ranks on a fake clock that time their waits for each other."""

import json

from support.fake_record import FakeRank

from otel_train._internal.core.stalls.peer_waits import Collective, PeerSample
from otel_train._internal.core.stalls.watchdog import StackSample

WORK = {"data": 0.05, "forward": 0.25, "backward": 0.5, "optimizer": 0.15, "other": 0.05}  # a step of 1 s


class FakePeer(FakeRank):
    def steps(self, count, wait=0.0, **extra):
        """`extra` has further seconds of work by phase. Each value may be a function of the step's number."""
        for _ in range(count):
            number = self.run.steps.done() + 1
            more = {name: each(number) if callable(each) else each for name, each in {**extra, "wait": wait}.items()}
            seconds = {phase: each + more.get(phase, 0.0) for phase, each in WORK.items()}
            self.spend(seconds["other"])
            self.fetch(self.data, seconds["data"])
            self.forward(seconds["forward"])
            start, _ = self.spend(seconds["backward"])
            self.emit.peer_wait(*self.spend(more["wait"]), "backward")
            self.emit.backward(start, self.now, 1.0, None, False)
            self.update(seconds["optimizer"])
            self.tick()
        return self

    def stands_still(self, seconds, hook=None, waiting=False, collective=None, line=1, **seen):
        """The background thread looks and writes twice a second."""
        sample = PeerSample(waiting, self.now if waiting else None, collective)
        stack = StackSample(f'  File "train.py", line {line}, in main', **seen)
        for _ in range(round(seconds * 2)):
            self.now += 0.5
            self.run.tick(self.now)
            self.run.peer_waits.look(self.now, sample)
            self.run.watchdog.look(self.now, self.run.activity(hook), lambda: stack)
            self.tick()
        return self

    def waits(self, seconds, name="all_reduce", sequence=7, hook="backward", **seen):
        return self.stands_still(seconds, hook, True, Collective(name, "0", sequence), line=2, **seen)


def write_big_job(records, ranks, steps, slow, hung):
    """One rank is slow in the second third of the steps, and another then hangs. Gives the records' bytes."""

    def lost(number):
        return 0.3 * (steps / 3 < number <= 2 * steps / 3)

    healthy, slowed, stuck = (FakePeer(records, rank=number, ranks=ranks) for number in (0, slow, hung))
    healthy.steps(steps, wait=lost).waits(30)
    slowed.steps(steps, backward=lost).waits(30)
    stuck.steps(steps, wait=lost).stands_still(30, "data")
    for fake in healthy, slowed, stuck:
        fake.end("interrupted", "SIGTERM")
    header, _, rest = healthy.path.read_bytes().partition(b"\n")
    for number in set(range(ranks)) - {0, slow, hung}:
        own = json.dumps(json.loads(header) | {"rank": number, "host": f"node{number // 8}"})
        healthy.path.with_name(f"rank-{number}.jsonl").write_bytes(own.encode() + b"\n" + rest)
    return sum(path.stat().st_size for path in healthy.path.parent.iterdir())
