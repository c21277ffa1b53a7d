"""The scheduler and both caches as a state machine: any arrivals, steps, cancellations and faults."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from scripted import (
    TILE_BYTES,
    Bench,
    ScriptedRunner,
    bundled,
    context_of,
    greedy,
    logits_after,
    plain_answer,
    prompt_of,
    stuttering,
)

from sightserve.engines.contract import Load
from sightserve.engines.runner import Limits

CONTEXT = 64
BAD_TOKEN, BAD_SHADE = 7, 9
ITEMS = st.lists(st.sampled_from([100, 100, 101, (1,), (2,), (1, 3), (4, 4)]), min_size=1, max_size=7)
PROMPTS = ITEMS.map(lambda items: prompt_of(*items)) | st.builds(
    lambda shade, rest: bundled(shade, *rest),
    st.sampled_from([0, 30]),
    st.lists(st.integers(100, 101), max_size=3),
)
LIMITS = st.builds(
    Limits,
    st.integers(1, 8),
    st.just(CONTEXT),
    st.sampled_from([64, 100, 400]),
    st.sampled_from([16, 1, 3, 64]),
    st.integers(1, 2),
)
TRAITS = st.fixed_dictionaries(
    {
        "short_rope_limit": st.sampled_from([None, 20]),
        "cheap_tokens": st.sampled_from([6, 0]),
        **dict.fromkeys(
            ("can_chunk", "can_reuse_prefix", "gives_all_logits", "batches_neighbours"),
            st.sampled_from([True, True, False]),
        ),
    }
)


class FaultyRunner(ScriptedRunner):
    def encode(self, tiles):
        if any(tile.pixels.flat[0] == BAD_SHADE for tile in tiles):
            raise MemoryError
        return super().encode(tiles)

    def run(self, rows):
        if any(BAD_TOKEN in row.token_ids for row in rows):
            raise MemoryError
        return super().run(rows)


class Traffic(RuleBasedStateMachine):
    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.bench = vocabulary, None
        self.expected, self.doomed = {}, set()

    @initialize(
        limits=LIMITS,
        traits=TRAITS,
        script=st.sampled_from([stuttering, logits_after]),
        tiles=st.sampled_from([1, 3, 100]),
    )
    def start(self, limits, traits, script, tiles):
        self.runner, self.cache_bytes = FaultyRunner(limits, script, **traits), tiles * TILE_BYTES
        self.bench = Bench(self.vocabulary, self.runner, self.cache_bytes)
        self.scheduler = self.bench.loop._scheduler

    @rule(
        prompt=PROMPTS,
        count=st.integers(1, 24),
        choices=st.sampled_from([1, 1, 3, 6]),
        scope=st.sampled_from("aab"),
        priority=st.integers(-1, 1),
        is_background=st.booleans(),
    )
    def arrive(self, prompt, count, choices, scope, priority, is_background):
        fields = {"cache_scope": scope, "priority": priority, "is_background": is_background}
        request_id = self.bench.add(prompt, **greedy(count, num_choices=choices, **fields))
        tokens = plain_answer(self.runner.script, prompt, count, CONTEXT, self.runner.traits.short_rope_limit)
        self.expected[request_id] = choices, [self.vocabulary.bytes_of(token) for token in tokens]

    @rule(items=ITEMS, fault=st.sampled_from([BAD_TOKEN, (BAD_SHADE,)]))
    def arrive_with_a_fault(self, items, fault):
        self.doomed.add(
            self.bench.add(prompt_of(*items[:3], fault, *items[3:6]), **greedy(3, cache_scope="a"))
        )

    @rule(count=st.sampled_from([1, 2, 5, 15]))
    def step(self, count):
        for _ in range(count):
            self.bench.step()
            self.books_match_the_runner()

    @precondition(lambda self: self.expected)
    @rule(index=st.integers(0, 99))
    def cancel(self, index):
        request_id = list(self.expected)[index % len(self.expected)]
        self.bench.loop.cancel(request_id)
        del self.expected[request_id]

    @invariant()
    def books_match_the_runner(self):
        running, idle = self.scheduler._slots.running, self.scheduler._slots._idle
        assert sorted(slot.index for slot in [*idle, *running.values()]) == list(
            range(len(self.runner.slots))
        )
        assert sum(self.bench.loop.load) == len({*running, *self.scheduler._waiting})
        assert {*running, *self.scheduler._waiting} == set(self.bench.loop._choices)
        for sequence, slot in running.items():
            assert (
                self.runner.slots[slot.index][: slot.length] == context_of(sequence)[: sequence.num_computed]
            )

    @invariant()
    def the_encoder_cache_is_bounded_and_pinned_only_by_the_running(self):
        cache = self.bench.loop._encoder_cache
        assert set(cache._pins) <= set(self.scheduler._slots.running)
        assert not self.runner.traits.can_chunk or cache.num_bytes <= max(self.cache_bytes, 2 * TILE_BYTES)

    @invariant()
    def every_answer_so_far_is_the_plain_one(self):
        for request_id, (choices, tokens) in self.expected.items():
            for answer in (self.bench.answers[request_id, choice] for choice in range(choices)):
                written = [entry.chosen.token for entry in answer.logprobs]
                assert not answer.error and written == (tokens if answer.finished else tokens[: len(written)])

    def teardown(self):
        if self.bench:
            self.bench.drain()
            self.every_answer_so_far_is_the_plain_one()
            for request_id, (choices, _) in self.expected.items():
                assert all(self.bench.answers[request_id, choice].finished for choice in range(choices))
            assert all(self.bench.answers[request_id, 0].error for request_id in self.doomed)
            assert self.bench.loop.take_vitals()[:2] == (Load(0, 0), 0)
            assert not self.bench.loop._encoder_cache._pins


def test_any_traffic_through_any_caches_gives_the_plain_answers(vocabulary):
    seeded = settings(
        max_examples=200, stateful_step_count=30, deadline=None, derandomize=True, database=None
    )
    run_state_machine_as_test(lambda: Traffic(vocabulary), settings=seeded)
