"""Runs a list of stages on all threads, in one call from Python.

Each thread starts on its own share of a stage's tasks, then helps with the others'. A thread that has lost
its core to another process therefore holds up no more than the task in its hands.
"""

import zlib
from pathlib import Path

import numpy as np
from numba import njit, prange, types

from sightserve.engines.tiles import Indices
from sightserve.engines.torch.int8 import attention, linear
from sightserve.engines.torch.int8.attention import Places, Scratch
from sightserve.engines.torch.int8.kernel_cache import with_checked_cache
from sightserve.engines.torch.int8.vectors import I32, ROWS, Operation, Value, call, kernel, primitive

ROUND, MULTIPLY, FILE, ATTEND = range(4)
COUNTER_SPACING = 8  # a cache line each
PATIENT_SPINS = 2000  # a few microseconds, before the core is offered to others


def new_counters(num_stages: int, num_threads: int) -> Indices:
    """For each stage: the tasks taken from each thread's share, and then the tasks done."""
    return np.zeros((num_stages, num_threads + 1, COUNTER_SPACING), np.int64)


@primitive
def _fetch_and_add(_: Value, counter: Value, amount: Value) -> Value:
    def generate(context: Value, builder: Value, _: Value, arguments: Value) -> Value:
        address = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", address, arguments[1], "acq_rel")

    return types.int64(counter, types.int64), generate


@primitive
def _read(_: Value, counter: Value) -> Value:
    def generate(context: Value, builder: Value, _: Value, arguments: Value) -> Value:
        address = context.make_array(counter)(context, builder, arguments[0]).data
        return builder.load_atomic(address, "acquire", 8)

    return types.int64(counter), generate


@primitive
def _offer_core(_: Value) -> Value:
    return types.int32(), lambda context, builder, *_: call(builder, "sched_yield", I32)


@kernel
def _share(num_tasks: int, thread: int, num_threads: int) -> int:
    """The first task that is the thread's own."""
    return -(-num_tasks * thread // num_threads)


@kernel
def _work(
    thread: int,
    stages: Indices,
    linears: Value,
    attentions: Value,
    places: Places,
    scratch: Scratch,
    counters: Indices,
) -> None:
    num_tokens, num_threads = len(places.slots), counters.shape[1] - 1
    for stage in range(len(stages)):
        kind, index, done = stages[stage, 0], stages[stage, 1], counters[stage, num_threads]
        if kind == ROUND:
            num_tasks = linear.count_roundings(num_tokens)
        elif kind == MULTIPLY:
            num_tasks = linear.count_products(linears[index], num_tokens)
        elif kind == FILE:
            num_tasks = attention.count_filings(num_tokens)
        else:
            num_tasks = attention.count_attendings(attentions[index], places)
        num_done = 0
        for turn in range(num_threads):
            owner = (thread + turn) % num_threads
            start, end = _share(num_tasks, owner, num_threads), _share(num_tasks, owner + 1, num_threads)
            while start + _read(counters[stage, owner]) < end:
                task = start + _fetch_and_add(counters[stage, owner], 1)
                if task >= end:
                    break
                if kind == ROUND:
                    linear.round_inputs(linears[index], task, num_tokens, scratch.scores[thread * ROWS :])
                elif kind == MULTIPLY:
                    upcoming = linear.panel_address(linears[index], task + 1)
                    if task + 1 == end:
                        following = linears[(index + 1) % len(linears)]
                        first = _share(linear.count_products(following, num_tokens), thread, num_threads)
                        upcoming = linear.panel_address(following, first)
                    linear.multiply(linears[index], task, num_tokens, upcoming)
                elif kind == FILE:
                    attention.file_tokens(attentions[index], task, places, scratch, thread)
                else:
                    attention.attend(attentions[index], task, places, scratch, thread)
                num_done += 1
        if num_done:
            _fetch_and_add(done, num_done)
        spins = 0
        while _read(done) < num_tasks:
            spins += 1
            if spins > PATIENT_SPINS:
                _offer_core()


def _compiled(version: int) -> Operation:
    """Numba keys its cache on this one file and on what the function closes over, hence `version`."""

    @njit(parallel=True, nogil=True, cache=True)
    def execute(
        stages: Indices, linears: Value, attentions: Value, places: Value, scratch: Value, counters: Indices
    ) -> int:
        slots, positions, cos, sin, runs = places  # a parallel loop takes in no tuples of arrays
        heads, bounds, scores, packed = scratch
        for thread in prange(counters.shape[1] - 1):
            places_, scratch_ = (
                Places(slots, positions, cos, sin, runs),
                Scratch(heads, bounds, scores, packed),
            )
            _work(np.int64(thread), stages, linears, attentions, places_, scratch_, counters)
        return version

    checked: Operation = with_checked_cache(execute)
    return checked


execute = _compiled(
    zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))
)
