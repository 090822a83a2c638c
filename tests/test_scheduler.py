"""The page pool and the scheduler under random load, over a stand-in for a model."""

import random
from array import array
from collections import Counter

import pytest

from kp import KpError
from kp.engine import scheduler as scheduling
from kp.engine.pages import PagePool
from kp.engine.scheduler import Scheduler
from kp.engine.sequence import Sequence

PAGE = 4
EXPAND_FROM = 9


@pytest.fixture(autouse=True)
def short_prompts_expand(monkeypatch):
    monkeypatch.setattr(scheduling, "EXPAND_FROM", EXPAND_FROM)


def next_token(tokens):
    return hash(tuple(tokens)) % 3


class Request(Sequence):
    """Generates this many tokens; with none, it wants the output of every position."""

    def __init__(self, prompt, new_tokens, fails=False):
        super().__init__(prompt, self._count_end)
        self.new_tokens, self.fails = new_tokens, fails
        self.outputs = []
        self.ends = 0
        self.forms = {}  # by position

    def _count_end(self):
        self.ends += 1

    @property
    def first_output(self):
        return super().first_output if self.new_tokens else len(self.outputs)

    def accept(self, results, row, count):
        if self.fails:
            raise KpError("not finite")
        self.outputs += results["tokens"][row : row + count]
        if self.new_tokens:
            self.tokens.append(self.outputs[-1])
        return len(self.outputs) == (self.new_tokens or self.prompt_length)

    def expected(self):
        tokens = list(self.tokens[: self.prompt_length])
        if not self.new_tokens:
            return [next_token(tokens[: i + 1]) for i in range(len(tokens))]
        for _ in range(self.new_tokens):
            tokens.append(next_token(tokens))
        return tokens[self.prompt_length :]


class Machine:
    """Runs steps on a cache whose every slot holds the tokens up to it, and checks each step."""

    def __init__(self, pages, step_tokens=16, step_outputs=4, reuse=True):
        self.scheduler = Scheduler(pages, PAGE, step_tokens, step_outputs, reuse, latent=True)
        self.pages, self.step_tokens, self.step_outputs = pages, step_tokens, step_outputs
        self.slots = {}
        self.restarts = 0

    def submit(self, *arguments, **options):
        self.scheduler.waiting.append(request := Request(*arguments, **options))
        return request

    def step(self):
        scheduler, before = self.scheduler, list(self.scheduler.running)
        work, self.running_before = scheduler.schedule(self.step_tokens), before
        self.restarts += sum(request in scheduler.waiting for request in before)
        assert work or not (scheduler.running or scheduler.waiting)
        chunks = [chunk for _, chunk, _ in work]
        assert sum(len(chunk.tokens) // 4 for chunk in chunks) <= self.step_tokens
        assert sum(chunk.outputs for chunk in chunks) <= self.step_outputs
        assert [chunk.expanded for chunk in chunks] == sorted(chunk.expanded for chunk in chunks)
        self.holders()
        scheduler.record(work, {"tokens": [token for item in work for token in self.run(*item[:2])]})
        self.holders()
        return work

    def run(self, request, chunk):
        pages, new = array("i", chunk.pages), array("i", chunk.tokens)
        stop = chunk.position + len(new)
        assert new and new == request.tokens[chunk.position : stop] and not request.cancelled
        for position in range(stop):
            slot, history = (pages[position // PAGE], position % PAGE), request.tokens[: position + 1]
            if position >= chunk.position:
                others = (other for other in self.scheduler.running if other is not request)
                assert all(  # only those that this step has admitted share a page that it writes
                    other.tokens[: position + 1] == history and other not in self.running_before
                    for other in others
                    if slot[0] in other.pages
                )
                assert request.forms.setdefault(position, chunk.expanded) == chunk.expanded
                self.slots[slot] = history
            assert self.slots[slot] == history
        return [next_token(request.tokens[: i + 1]) for i in range(stop - chunk.outputs, stop)]

    def holders(self):
        holders = Counter(page for request in self.scheduler.running for page in request.pages)
        assert self.scheduler.pool.available == self.pages - len(holders)
        assert not any(request.pages for request in self.scheduler.waiting)

    def drain(self):
        for _ in range(10_000):
            if not self.step():
                break
        assert not (self.scheduler.running or self.scheduler.waiting)
        assert sorted(self.scheduler.pool.allocate() for _ in range(self.pages)) == list(range(self.pages))

    def complete(self, *arguments, **options):
        request = self.submit(*arguments, **options)
        while not request.ended:
            self.step()
        return request


@pytest.mark.parametrize("seed", range(60))
def test_random_traffic_gets_right_answers_and_leaks_nothing(seed):
    rng = random.Random(seed)
    machine = Machine(rng.randint(10, 30), rng.choice([1, 5, 32]), rng.choice([1, 3, 8]), reuse=seed % 4 > 0)
    stems = [rng.choices(range(3), k=20) for _ in range(3)]
    requests = []
    while len(requests) < 40:
        for _ in range(rng.choice([0, 0, 1, 3])):
            prompt = rng.choice(stems)[: rng.randint(1, 20)] + rng.choices(range(3), k=rng.choice([0, 4]))
            requests.append(machine.submit(prompt, rng.randint(0, 16), fails=rng.random() < 0.05))
        if requests and rng.random() < 0.1:
            rng.choice(requests).cancelled = True
        machine.step()
    machine.drain()

    for request in requests:
        assert request.ends == 1
        assert request.outputs == request.expected()[: len(request.outputs)]
        if not request.cancelled:
            assert bool(request.error) == request.fails
            assert request.fails or request.outputs == request.expected()


def test_a_full_pool_pre_empts_the_newest_and_all_finish():
    machine = Machine(pages=8)
    requests = [machine.submit([i] * 3, 29) for i in range(4)]  # each ends up needing every page
    while not requests[0].ended:
        assert requests[0] in [request for request, *_ in machine.step()]
    machine.drain()
    assert machine.restarts >= 3
    assert all(request.outputs == request.expected() for request in requests)


def test_a_long_prompt_does_not_hold_up_answers():
    machine = Machine(pages=100)
    answering = machine.submit([0], 50)
    long = machine.submit([1] * 200, 1)
    steps = 0
    while not long.ended:
        machine.step()
        steps += 1
    assert len(answering.outputs) == steps == 14  # 15 of the prompt's tokens a step


@pytest.mark.parametrize(("steps", "cached"), [(0, 0), (1, 16), (4, 36)], ids=["queued", "prefill", "decode"])
def test_cancelling_frees_pages_and_keeps_the_finished_prefix(steps, cached):
    machine = Machine(pages=30)
    request = machine.submit(range(40), 20)
    for _ in range(steps):
        machine.step()
    request.cancelled = True
    assert not machine.step()
    assert (request.ends, request.error, machine.scheduler.pool.available) == (1, None, 30)
    assert machine.complete(range(40), 1).cached_tokens == cached  # the last token is always computed


def test_a_pre_empted_request_can_be_cancelled():
    machine = Machine(pages=8)
    first, second = machine.submit([0] * 3, 29), machine.submit([1] * 3, 29)
    while not machine.restarts:
        machine.step()
    second.cancelled = True
    machine.step()
    assert second.ended and not first.ended
    machine.drain()


def test_a_failed_request_leaves_no_pages_to_reuse():
    machine = Machine(pages=30)
    assert machine.complete(range(40), 5, fails=True).error
    assert machine.complete(range(40), 5).cached_tokens == 0


def test_prompts_that_arrive_together_compute_what_they_share_once():
    machine = Machine(pages=30, step_tokens=64)
    requests = [machine.submit([*range(20), last], 3) for last in range(4)]
    assert [len(chunk.tokens) // 4 for _, chunk, _ in machine.step()] == [21, 1, 1, 1]
    machine.drain()
    assert all(request.outputs == request.expected() for request in requests)


def test_an_equal_page_after_another_prefix_is_no_hit():
    machine = Machine(pages=30)
    machine.complete([0] * 4 + [1] * 4 + [2], 1)
    machine.complete([2] * 9, 1)
    assert machine.complete([2] * 4 + [1] * 4 + [2], 1).cached_tokens == 4


def test_the_pool_evicts_the_least_recently_used_page_and_never_a_held_one():
    pool = PagePool(4)
    pages = {tokens: pool.allocate() for tokens in (b"held", b"old", b"new")}
    for tokens, page in pages.items():
        pool.finish(page, PagePool.ROOTS[0], tokens)
    pool.release(pages[b"new"])
    pool.release(pages[b"old"])
    pool.release(pool.reuse(PagePool.ROOTS[0], b"new")[0])

    assert pool.allocate() not in pages.values()
    assert [pool.allocate(), pool.allocate()] == [pages[b"old"], pages[b"new"]]
    assert pool.available == 0
    assert pool.reuse(PagePool.ROOTS[0], b"old") is None
    assert pool.reuse(PagePool.ROOTS[0], b"held")[0] == pages[b"held"]
