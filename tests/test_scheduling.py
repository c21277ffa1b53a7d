"""The scheduler and both caches, on a scripted runner."""

from dataclasses import replace

import pytest
from scripted import ROOMY, TILE_BYTES, Bench, ScriptedRunner, greedy, prompt_of

from sightserve.engines.contract import Load, Stopping
from sightserve.engines.decoding.fairness import MAX_OVERTAKES
from sightserve.engines.errors import EngineError
from sightserve.engines.runner import Limits


def test_the_prefix_cache_knows_which_image_it_holds(vocabulary):
    bench = Bench(vocabulary)

    def cached(*items, **fields):
        return bench.answer(prompt_of(*items), **greedy(1, **fields)).finished.cached_tokens

    assert cached(7, 8, (1,), 9, 9) == 0
    assert cached(7, 8, (1,), 9, 9) == 8
    assert cached(7, 8, (1,), 9) == 6
    assert cached(7, 8, (2,), 9, 9) == 2
    assert cached(7, 8, (1,), 9, 5) == 7
    assert cached(7, 8, (1,), 9, 9, cache_scope="other") == 0


def test_a_tile_is_encoded_once_in_each_scope(vocabulary):
    bench = Bench(vocabulary)
    bench.answer(prompt_of(7, (1,), (1, 2), (2,)), **greedy(1))
    bench.answer(prompt_of(8, (2,), (3,)), **greedy(1))
    bench.answer(prompt_of(8, (2,)), **greedy(1, cache_scope="other"))
    assert bench.runner.encoded == [1, 2, 3, 2]


def test_choices_share_their_prompt(vocabulary):
    bench = Bench(vocabulary)
    bench.answer(prompt_of((1,), (2,), *range(100, 150)), **greedy(1, num_choices=5))
    assert [[len(row.token_ids) for row in rows] for rows in bench.runner.steps] == [[58]]


def test_a_stream_gets_a_token_in_every_step_while_a_picture_comes_in(vocabulary):
    bench = Bench(vocabulary, ScriptedRunner(replace(ROOMY, step_tokens=8)))
    stream = bench.add(prompt_of(5), **greedy(100))
    newcomer = bench.add(prompt_of(*[(shade,) for shade in range(10)], *range(40)), **greedy(1))
    for step in range(1, 41):
        num_encoded = len(bench.runner.encoded)
        bench.step()
        assert len(bench.answers[stream, 0].logprobs) == step
        prompt_tokens = sum(len(row.token_ids) for row in bench.runner.steps[-1]) - 1
        assert prompt_tokens <= (3 if len(bench.runner.encoded) == num_encoded else 0)
    assert bench.answers[newcomer, 0].finished


def test_a_short_question_does_not_wait_for_an_earlier_picture(vocabulary):
    bench = Bench(vocabulary)
    bench.add(prompt_of(*[(shade,) for shade in range(10)]), **greedy(1))
    question = bench.add(prompt_of(*range(30)), **greedy(1))
    bench.step()
    assert bench.answers[question, 0].finished and len(bench.runner.encoded) == 1


def test_running_sequences_move_together_and_cached_prompts_survive_it(vocabulary):
    bench = Bench(vocabulary, ScriptedRunner(batches_neighbours=True))
    for token in range(4):
        bench.answer(prompt_of(*[token] * 9), **greedy(1))
    for token in range(4, 7):
        bench.add(prompt_of(token), **greedy(3))
    bench.drain()
    assert sorted(row.slot for row in bench.runner.steps[-1]) == [0, 1, 2]
    assert [bench.answer(prompt_of(*[n] * 9), **greedy(1)).finished.cached_tokens for n in range(4)] == [
        9
    ] * 4


def test_a_full_cache_makes_requests_wait(vocabulary):
    bench = Bench(vocabulary, ScriptedRunner(Limits(4, 50, 50, 50)))
    requests = [bench.add(prompt_of(*[token] * 30), **greedy(10)) for token in (1, 2, 3)]
    bench.step()
    assert bench.loop.load == Load(running=1, waiting=2)
    bench.drain()
    assert [bench.answers[request, 0].finished.completion_tokens for request in requests] == [10] * 3


def test_a_failing_encoder_harms_no_other_request(vocabulary):
    bench = Bench(vocabulary)
    bench.runner.encode = lambda tiles: 1 / 0
    stream, picture = bench.add(prompt_of(5), **greedy(5)), bench.add(prompt_of((1,), 6), **greedy(5))
    bench.drain()
    assert bench.answers[stream, 0].finished.completion_tokens == 5
    assert isinstance(error := bench.answers[picture, 0].error, EngineError) and "division" not in str(error)


def test_a_lower_priority_number_goes_first(vocabulary):
    bench = Bench(vocabulary, ScriptedRunner(replace(ROOMY, num_slots=1)))
    for token, priority in ((11, 0), (12, 5), (13, -1), (14, 0)):
        bench.add(prompt_of(token), stopping=Stopping(1), priority=priority)
    bench.drain()
    assert [row.token_ids for (row,) in bench.runner.steps] == [[13], [11], [14], [12]]


@pytest.mark.parametrize("limits", [Limits(2, 50, 400, 50), Limits(8, 50, 70, 50)], ids=["slots", "tokens"])
def test_background_work_makes_way_and_sleeps(vocabulary, limits):
    def steps_for_a_live_answer(num_background):
        bench = Bench(vocabulary, ScriptedRunner(limits), TILE_BYTES)
        lines = [prompt_of(*[n] * 20, (n,), (n + 10,)) for n in range(num_background)]
        background = [bench.add(line, **greedy(5, is_background=True, priority=-9)) for line in lines]
        bench.step()
        bench.runner.steps.clear()
        live = bench.add(prompt_of(*[9] * 20, (9,)), **greedy(5))
        while not bench.answers[live, 0].finished:
            bench.step()
        steps = [[row.token_ids for row in rows] for rows in bench.runner.steps]
        bench.drain()
        assert all(bench.answers[request, 0].finished for request in background)
        return steps

    assert steps_for_a_live_answer(4) == steps_for_a_live_answer(0)


def steps_until_answered(bench, request_id):
    for step in range(1, 1000):
        bench.step()
        if bench.answers[request_id, 0].finished:
            return step


@pytest.mark.parametrize(
    "limits", [Limits(8, 400, 4000, 400), Limits(32, 400, 400, 400)], ids=["slots", "tokens"]
)
@pytest.mark.parametrize(("prompts", "choices"), [(1, 40), (40, 1)])
def test_a_request_with_many_answers_makes_way_for_a_small_one(vocabulary, limits, prompts, choices):
    bench = Bench(vocabulary, ScriptedRunner(limits))
    for _ in range(prompts):
        bench.add(prompt_of(*[5] * 40), **greedy(300, num_choices=choices, group="huge", priority=-1))
    for _ in range(5):
        bench.step()
    assert bench.loop.load.running >= 8  # it has all that nobody else wants
    assert steps_until_answered(bench, bench.add(prompt_of(*[6] * 60), **greedy(3))) <= 4


@pytest.mark.parametrize("item", [(1,), 7], ids=["tiles", "text"])
def test_a_long_prompt_and_short_ones_both_get_on(vocabulary, item):
    bench = Bench(vocabulary, ScriptedRunner(replace(ROOMY, step_tokens=8)))
    long = bench.add(prompt_of(*[(n,) for n in range(10, 60)] if item != 7 else [8] * 390), **greedy(1))
    for scope in range(99):
        short = bench.add(prompt_of(item, *[9] * 4), **greedy(1, cache_scope=str(scope)))
        assert steps_until_answered(bench, short) <= 8
    assert bench.answers[long, 0].finished


def test_small_requests_pass_one_that_waits_for_room_but_not_for_ever(vocabulary):
    bench = Bench(vocabulary, ScriptedRunner(Limits(4, 400, 400, 400)))
    bench.add(prompt_of(*[1] * 200), **greedy(150))
    large = bench.add(prompt_of(*[2] * 300), **greedy(1))
    waits = [
        steps_until_answered(bench, bench.add(prompt_of(3), **greedy(1))) for _ in range(MAX_OVERTAKES + 1)
    ]
    assert max(waits[:-1]) <= 2 and bench.answers[large, 0].finished


def test_no_answer_loses_its_slot_to_a_choice_that_still_waits_for_its_prompt(vocabulary):
    bench = Bench(vocabulary, ScriptedRunner(replace(ROOMY, step_tokens=16)))
    bench.add(prompt_of(5), **greedy(300, num_choices=40))
    bench.step()
    bench.step()
    steps_until_answered(bench, bench.add(prompt_of(*[6] * 200), **greedy(3, num_choices=2)))
    assert bench.loop.take_vitals().counts["num_preemptions"] == 2
