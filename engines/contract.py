"""What the server may ask of an engine, and what it hears back. All of it is plain data."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from sightserve.engines.errors import EngineError, RequestError
from sightserve.engines.prompt import Detail, Modality, Prompt, Size

FinishReason = Literal["stop", "length"]
ConstraintKind = Literal["json", "regex", "choice", "grammar"]
RawPrompt = str | list[int]  # text or token ids, in no chat format
# Where an answer starts: in a turn opened for it, within a message that it continues, or after any text.
Start = Literal["turn", "message", "text"]
Tally = Literal[
    "accepted_draft_tokens",
    "drafted_tokens",
    "engine_restarts",
    "forced_tokens",
    "mm_cache_hits",
    "mm_cache_queries",
    "num_preemptions",
    "prefix_cache_hits",
    "prefix_cache_queries",
]
PictureTokens = Callable[[Size, Detail], int]  # the positions that a picture would fill; must pickle
# Once a grammar has captured a rule by this name, the answer ends greedily and gets no `key_meanings`.
CALLS_OPENED = "sightserve:calls"


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    ends_greedily: bool = False  # where a grammar lets the answer end or go on, chance has no say


@dataclass(frozen=True)
class Stopping:
    max_tokens: int | None = None  # None is all the free context
    min_tokens: int = 0
    strings: tuple[str, ...] = ()
    keep_string: bool = False
    token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False


@dataclass(frozen=True)
class Constraint:
    kind: ConstraintKind
    source: str  # a schema or a list of choices as JSON; a regex or a Lark or GBNF grammar as it is
    param: str | None = None  # what an error should blame
    parts: Mapping[str, "Constraint"] = field(default_factory=dict)  # a Lark grammar calls them as @name
    is_closed: bool = False  # whether a schema's objects have no unlisted keys, unless it allows them
    is_object: bool = False  # whether the answer must be an object, whatever else the schema allows
    whitespace: str | None = None  # a regex for the gaps in JSON
    spelt_ids: frozenset[int] = frozenset()  # special tokens that the answer's text must show
    starts_free: bool = False  # whether it allows any text until calls are opened


@dataclass(frozen=True)
class Request:
    id: str
    prompt: Prompt | RawPrompt
    sampling: Sampling = Sampling()
    stopping: Stopping = Stopping()
    constraint: Constraint | None = None
    num_choices: int = 1
    top_logprobs: int | None = None  # None is no logprobs at all
    spell_special_tokens: bool = False
    cache_scope: str = ""  # requests share cached work only within one scope
    cache_key: str = ""  # requests with the same one are likely to share work, so they share a replica
    group: str = ""  # requests that one caller made in one go, which get one share of the engine
    priority: int = 0  # lower goes first
    is_background: bool = False  # runs only while nothing else wants the engine
    starts_at: Start = "turn"
    key_meanings: Mapping[str, str] = field(default_factory=dict)  # shown to the model beside those JSON keys
    wants_odds: bool = False


class Logprob(NamedTuple):
    token: bytes
    value: float


class TokenLogprobs(NamedTuple):
    chosen: Logprob
    best: list[Logprob]
    shown: bytes = b""  # what the token added to the answer, which leaves out special tokens and healed text


class Odds(NamedTuple):
    """A sampled token's bytes in the answer, and its log probability among the tokens that were allowed."""

    start: int
    end: int
    value: float
    as_an_end: float  # of any token that would end a JSON string or number as this one would


@dataclass(frozen=True)
class Accepted:
    """The request is sound and has joined the queue. Comes first, unless `Failed` does.

    It comes once more if the request moves to another replica, which it does only before any output.
    """

    prompt_tokens: int
    image_tokens: int
    replica: str = ""


@dataclass(frozen=True)
class Delta:
    choice: int
    text: str
    logprobs: list[TokenLogprobs]
    completion_tokens: int  # so far
    cached_tokens: int


@dataclass(frozen=True)
class Finished:
    choice: int
    reason: FinishReason
    completion_tokens: int
    cached_tokens: int
    odds: list[Odds]
    running_seconds: float = field(compare=False)  # since it first got a slot


@dataclass(frozen=True)
class Failed:
    """Ends the request, with all its choices."""

    error: RequestError | EngineError


Event = Accepted | Delta | Finished | Failed


async def until_ended(
    queue: asyncio.Queue[Event], unfinished: int, at_end: Callable[[], object]
) -> AsyncIterator[Event]:
    """The events of a request that has so many choices. `at_end` is called just before the last."""
    while unfinished:
        event = await queue.get()
        unfinished = 0 if isinstance(event, Failed) else unfinished - isinstance(event, Finished)
        if not unfinished:
            at_end()
        yield event


class Load(NamedTuple):
    """How many choices hold a KV slot, and how many are queued for one."""

    running: int = 0
    waiting: int = 0


@dataclass(frozen=True)
class ToolSyntax:
    """A model's calls: the opener, then head, name, middle, arguments and tail, with joints between."""

    opener: str
    heads: tuple[str, ...]  # any one of them
    middles: tuple[str, ...]  # likewise
    tail: str
    joints: tuple[str, ...]  # with none, an answer has one call
    token_ids: Mapping[str, int] = field(default_factory=dict)  # of the control tokens in all those
    prose_ids: tuple[int, ...] = ()  # of the control tokens besides the opener that text may hold: `<think>`
    needs_opener: bool = True  # before every call; otherwise only before a first one that follows text
    # What the template can write in one message with a call.
    holds_text: bool = True
    holds_more_calls: bool = True
    words: frozenset[str] = frozenset()  # names and keys that the template must be able to recognise


@dataclass(frozen=True)
class ChatFormat:
    """How a model's messages are written out."""

    template: str  # Jinja
    variables: Mapping[str, object] = field(default_factory=dict)
    takes_parts: bool = False  # whether the template reads content as a list rather than as a string
    takes_system_parts: bool = True  # the same, for a system message that is all text
    # What stands for each kind of media in the rendered template.
    markers: Mapping[Modality, str] = field(default_factory=lambda: {Modality.IMAGE: "<image>"})
    after_image: str = ""
    sees_all_pictures: bool = True  # or, as under cross-attention, text sees only the last unbroken run
    keeps_parts_apart: bool = False  # whether each text part is tokenised alone
    tool_syntax: ToolSyntax | None = None


@dataclass(frozen=True)
class ModelInfo:
    fingerprint: str
    context_length: int
    max_sequences: int  # answers that can be written at once
    modalities: frozenset[Modality]
    chat_format: ChatFormat
    picture_tokens: PictureTokens


class Engine(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    @property
    def load(self) -> Load | None:
        """None while the engine cannot serve."""

    @property
    def num_replicas(self) -> int:
        """That can serve now. An engine without replicas counts as one."""

    @property
    def kv_usage(self) -> float:
        """The share of the KV cache that running answers claim."""

    @property
    def totals(self) -> Counter[Tally]: ...

    def check_ready(self) -> None:
        """Raises `EngineDown` while `load` is None."""

    def generate(self, request: Request) -> AsyncIterator[Event]:
        """Submit a request at once. Its events end when every choice has finished, or on `Failed`."""

    def cancel(self, request_id: str) -> None:
        """Drop a request's work and fail its events. Does nothing if it has ended."""
