"""Spreads requests over the hosts' schedulers, and divides each step among them."""

from collections import deque
from collections.abc import Iterator
from collections.abc import Sequence as Many

from kp.engine.scheduler import Scheduler, Work
from kp.engine.sequence import Sequence

_ANSWER_TOKENS = 256  # what a request's answer is taken to cost, in prompt tokens


class Dispatcher:
    """A request stays in one queue until a host has room for it, and then on that host until it ends."""

    def __init__(self, schedulers: Many[Scheduler], threads: Many[int], step_tokens: int) -> None:
        self.schedulers = schedulers
        self.waiting: deque[Sequence] = deque()
        self._speeds = [count / max(threads) for count in threads]
        self._step_tokens = step_tokens  # over all hosts

    @property
    def busy(self) -> bool:
        return bool(self.waiting) or any(host.running or host.waiting for host in self.schedulers)

    def schedule(self, prompt_tokens: int) -> list[list[Work]]:
        """Each host's next step. Hosts run in step, so a smaller one takes less than this much of prompts."""
        self._assign()
        hosts = self.schedulers
        left = self._step_tokens - sum(host.decode_tokens for host in hosts)
        each = min(prompt_tokens, left // max(sum(host.has_prompts for host in hosts), 1))
        return [
            host.schedule(max(int(each * speed), 1)) for host, speed in zip(hosts, self._speeds, strict=True)
        ]

    def drain(self) -> Iterator[tuple[Scheduler, Sequence]]:
        """Every open request, with the scheduler that can end it."""
        for host in self.schedulers:
            yield from ((host, sequence) for sequence in (*host.running, *host.waiting))
        yield from ((self.schedulers[0], sequence) for sequence in self.waiting)

    def _assign(self) -> None:
        """Each to the host that would be done with it soonest, which favours one that has its prefix."""
        hosts, loads = self.schedulers, None
        while self.waiting and (free := [i for i, host in enumerate(hosts) if host.has_room]):
            sequence, chosen = self.waiting.popleft(), free[0]
            if len(free) > 1:
                loads = loads or [sum(map(_cost, (*host.running, *host.waiting))) for host in hosts]
                after = {i: loads[i] + _cost(sequence) - hosts[i].cached_tokens(sequence) for i in free}
                chosen = min(free, key=lambda i: after[i] / self._speeds[i])
                loads[chosen] = after[chosen]
            hosts[chosen].waiting.append(sequence)


def _cost(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.computed + _ANSWER_TOKENS
