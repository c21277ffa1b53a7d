"""Has each new constraint compiled in a process that may die of it, before the engine takes it on.

llguidance's own limits miss many ways in which a few kilobytes take minutes or gigabytes, and nothing can
stop it on a thread. The process also keeps our rewriting of schemas from holding the step loop's GIL.
"""

import functools
import hashlib

from llguidance import LLTokenizer

from sightserve.engines.allocator import release_free_pages
from sightserve.engines.contract import Constraint
from sightserve.engines.decoding.compiling import TOO_COSTLY, Translation, refusal, translate
from sightserve.engines.errors import EngineError, RequestError
from sightserve.engines.recent import Recent
from sightserve.engines.sandbox import Died, Sandbox

MAX_SECONDS = 0.8
MAX_MEMORY_BYTES = 400 << 20
NUM_PROCESSES = 4
CACHE_BYTES = 16 << 20
BYTES_OF_AN_ENTRY = 500  # beside its text

_passed = Recent[Translation](CACHE_BYTES)
_sandbox = Sandbox(NUM_PROCESSES, MAX_MEMORY_BYTES)


def warm_up() -> None:
    """Starts a process, and does not wait for it."""
    _sandbox.submit(functools.partial(_try, Constraint("json", "{}"), 0), MAX_SECONDS)


def tried(constraint: Constraint, vocabulary_size: int, scope: str) -> Translation:
    key = scope, vocabulary_size, hashlib.sha256(repr(constraint).encode()).digest()
    if not (translation := _passed.get(key)):
        errand = _sandbox.submit(functools.partial(_try, constraint, vocabulary_size), MAX_SECONDS)
        try:
            translation = errand.outcome.result()
        except Died as death:
            warm_up()
            raise refusal(TOO_COSTLY, constraint.param) from death
        _passed.put(key, translation, len(translation.grammars) + BYTES_OF_AN_ENTRY)
    return translation


def _try(constraint: Constraint, vocabulary_size: int) -> Translation:
    try:
        return translate(constraint, _bytes_only(vocabulary_size))
    except RequestError:
        raise
    except MemoryError as error:
        raise refusal(TOO_COSTLY, constraint.param) from error
    except BaseException as error:  # as a panic in Rust is
        EngineError.logged(error)
        raise refusal("the compiler cannot read it.", constraint.param) from error
    finally:
        release_free_pages()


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
