"""Where requests go among replicas, how text comes back, and how figures add up. No Ray is started."""

import asyncio
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from sightserve.engines.contract import Delta, Finished, Load, Request
from sightserve.engines.prompt import Media, Modality, Prompt, Text
from sightserve.engines.replicas.affinity import keys_of
from sightserve.engines.replicas.messages import Standing
from sightserve.engines.replicas.pile import Pile
from sightserve.engines.replicas.placement import Placement
from sightserve.engines.replicas.roster import Roster
from sightserve.engines.reports import Ready


def chat(*parts, **fields):
    """Bytes are a picture."""
    pieces = [Media(Modality.IMAGE, part) if isinstance(part, bytes) else Text(part, True) for part in parts]
    return Request("", Prompt.join([each for piece in pieces for each in (piece, Text("<end>"))]), **fields)


@pytest.fixture
def send():
    placement = Placement(slots=32)

    def send(request, stays=False, among="ab"):
        replica = placement.choose(request, keys := keys_of(request), among)
        placement.enter(request, keys, replica)
        if not stays:
            placement.leave(request, replica)
        return replica

    return send


@pytest.mark.parametrize(
    ("first", "second", "are_together"),
    [
        (chat(b"1", "Read"), chat("Hi", b"1", "Sum", b"2"), True),
        (chat("Read", b"1"), chat("Read", b"2", b"1"), False),
        (chat(b"1", cache_key="k"), chat(b"2", cache_key="k"), True),
        (chat(b"1", cache_key="k"), chat(b"1", cache_key="l"), False),
        (chat(b"1", cache_scope="mine"), chat(b"1", cache_scope="yours"), False),
        (chat("System", "Hi"), chat("System", "Hi", "Hello", "And?"), True),
        (chat(*"x" * 40), chat(*"x" * 42), True),
        (chat("System", "Hi"), chat("System", "Ho"), False),
        (Request("", [1] * 2000), Request("", [1] * 3000), True),
        (Request("", "Once"), Request("", "Twice"), False),
    ],
)
def test_requests_that_can_share_a_cache_stay_together(send, first, second, are_together):
    assert (send(first) == send(second)) == are_together


def test_a_new_key_goes_to_the_fewest_answers(send):
    assert send(chat(b"many", num_choices=3), stays=True) == "a"
    assert "".join(send(chat(bytes([number])), stays=True) for number in range(5)) == "bbbab"


def test_a_key_moves_once_its_replica_leads_by_an_eighth_of_its_slots(send):
    assert "".join(send(chat(b"1"), stays=True) for _ in range(13)) == "aaaabbbbbbbba"


def test_a_key_whose_replica_has_gone_finds_a_new_home(send):
    assert [send(chat(b"1"), among=among) for among in ("ab", "b", "ab")] == ["a", "b", "b"]


def test_a_batch_does_not_drive_a_live_request_from_its_cache(send):
    live = chat(b"1")
    assert send(live) == "a"
    send(replace(live, is_background=True, num_choices=9), stays=True)
    assert send(live) == "a"
    assert [send(chat(bytes([number]))) for number in range(2)] == ["b", "b"]
    assert send(replace(live, is_background=True)) == "b"


def test_text_that_waits_is_joined_by_choice_and_goes_with_the_next_ending():
    def delta(choice, text, tokens):
        return Delta(choice, text, list(text), tokens, 0)

    async def parcels():
        pile = Pile()
        pile.add(delta(0, "a", 1), 3600)
        first = await pile.take()
        for event in (delta(0, "b", 2), delta(1, "x", 1), delta(0, "c", 3)):
            pile.add(event, 3600)
        taking = asyncio.create_task(pile.take())
        for _ in range(5):
            await asyncio.sleep(0)
        pile.add(ending, 3600)
        return first, await taking

    ending = Finished(0, "stop", 3, 0, [], 0)
    assert asyncio.run(parcels()) == ([delta(0, "a", 1)], [delta(0, "bc", 3), delta(1, "x", 1), ending])


def standing(replica, taken_at, load=(0, 0), fingerprint="onnx-int8", **totals):
    return Standing(replica, taken_at, fingerprint, load and Load(*load), 0.5, Counter(totals))


def test_replicas_of_another_revision_are_told_apart():
    info = SimpleNamespace(fingerprint="onnx-int8")
    old, elsewhere, new = (
        Ready(info, Path(root, "snapshots", digit * 40, "cpu"), uses_gpu=False).kind
        for root, digit in [("/a", "1"), ("/b", "1"), ("/a", "2")]
    )
    roster = Roster(old)
    roster.hear_from_all([standing("same", 1, fingerprint=elsewhere), standing("newer", 1, fingerprint=new)])
    assert list(roster.serving) == ["same"]


def test_figures_add_up_and_counters_outlive_their_replica():
    roster = Roster("onnx-int8")
    roster.hear_from_all(
        [standing("a", 1, (1, 2), forced_tokens=3), standing("b", 1, (3, 4), forced_tokens=4)]
    )
    assert (roster.load, roster.kv_usage, roster.totals["forced_tokens"]) == ((4, 6), 0.5, 7)
    roster.hear_from_all([standing("b", 2, forced_tokens=5)])
    assert (roster.load, roster.totals["forced_tokens"]) == ((0, 0), 8)
    roster.hear(standing("a", 2, forced_tokens=4))  # retired, and finishing its last request
    assert (list(roster.serving), roster.totals["forced_tokens"]) == (["b"], 9)


def test_old_news_does_not_bring_a_replica_back():
    roster = Roster("onnx-int8")
    roster.hear_from_all([standing("a", 1)])
    roster.hear(standing("a", 3, load=None))
    roster.hear_from_all([standing("a", 2)])
    assert roster.load is None
    roster.hear_from_all([standing("a", 4)])
    assert roster.load == (0, 0)


def test_a_replica_in_another_precision_is_not_used(caplog):
    roster = Roster("onnx-int8")
    roster.hear_from_all([standing("a", 1), standing("b", 1, fingerprint="torch-int8")])
    assert list(roster.serving) == ["a"]
    assert "b is not used: it runs torch-int8" in caplog.text
