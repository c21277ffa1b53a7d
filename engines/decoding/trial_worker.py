"""The process that tries constraints. The kernel ends it if one takes too much, even within native code."""

import functools
import logging
import os
import resource
import signal
import traceback

from llguidance import LLTokenizer

from sightserve.engines import pipes
from sightserve.engines.allocator import release_free_pages
from sightserve.engines.contract import Constraint
from sightserve.engines.decoding.compiling import TOO_COSTLY, Translation, refusal, translate
from sightserve.engines.errors import RequestError

MAX_SECONDS = 0.9  # of the processor, so a busy machine refuses no more than an idle one
PATIENCE_SECONDS = 60  # by the clock, for a hang that uses no processor
MAX_MEMORY_BYTES = 400 << 20

log = logging.getLogger("sightserve.engines.decoding.trial_worker")


@functools.cache
def _bytes_only(vocabulary_size: int) -> LLTokenizer:
    """It stands in for the model's, which would take a second to build. A grammar may name any token's id."""
    encoder = {bytes([byte]): byte for byte in range(256)}
    tokenizer: LLTokenizer = LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]  # the stubs lack it
        encoder=encoder,
        special_tokens={"<>": 256},
        pattern=".",
        eos_token=256,
        n_vocab=max(vocabulary_size, 257),
    )
    return tokenizer


def _outcome(constraint: Constraint, tokenizer: LLTokenizer) -> Translation | RequestError:
    try:
        return translate(constraint, tokenizer)
    except RequestError as error:
        return error
    except MemoryError:
        return refusal(TOO_COSTLY, constraint.param)
    except BaseException as error:  # as a panic in Rust is
        frames = "".join(traceback.format_tb(error.__traceback__))  # its message may quote the constraint
        log.error("A constraint raised %s\n%s", type(error).__name__, frames)
        return refusal("the compiler cannot read it.", constraint.param)


def _serve() -> None:
    inbound, outbound = pipes.become_child()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly if the engine has gone
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, MAX_MEMORY_BYTES)):
        if not 0 <= resource.getrlimit(limit)[0] < most:
            resource.setrlimit(limit, (most, most))
    # Rust prints its panics, which may quote the constraint. Only our own log stays open.
    logging.basicConfig(stream=os.fdopen(os.dup(2), "w"), format="%(message)s", force=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    while order := pipes.receive(inbound):
        constraint, tokenizer = order[0], _bytes_only(order[1])
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        signal.alarm(PATIENCE_SECONDS)
        outcome = _outcome(constraint, tokenizer)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)
        pipes.send(outbound, outcome)
        del order, constraint, outcome
        release_free_pages()


if __name__ == "__main__":
    _serve()
