"""One answer in the making, as the scheduler sees it."""

from dataclasses import dataclass, field

from sightserve.engines.decoding.drafts import Drafter
from sightserve.engines.tiles import Bundle, Span, Token


@dataclass(eq=False)
class Sequence:
    request_id: str
    tokens: list[Token]  # the prompt, then the answer so far
    spans: list[Span] = field(default_factory=list)
    cache_scope: str = ""
    priority: int = 0
    is_background: bool = False
    group: str = ""
    bundle: Bundle | None = None
    num_computed: int = 0
    num_overtakes: int = 0  # by later arrivals, while it waited for room
    admitted_at: float = 0
    num_cached: int | None = None  # tokens found in the prefix cache when it was first admitted
    prompt_length: int = field(init=False)
    # The first position whose logits are still wanted: the last token's, unless forced tokens owe logprobs.
    first_wanted: int = field(init=False)
    drafter: Drafter = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.first_wanted = len(self.tokens) - 1
        self.drafter = Drafter(self.tokens)

    @property
    def is_in_prompt(self) -> bool:
        return self.num_computed < self.prompt_length

    @property
    def extra_tokens(self) -> int:
        return self.bundle.extra_tokens if self.bundle else 0

    @property
    def footprint(self) -> int:
        """In the KV cache, once all its tokens are computed."""
        return len(self.tokens) + self.extra_tokens

    @property
    def num_behind(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def wanted(self) -> range:
        return range(self.first_wanted, len(self.tokens))

    def spans_before(self, end: int) -> list[Span]:
        """The spans that computing up to `end` would touch."""
        if not self.is_in_prompt:
            return []
        return [span for span in self.spans if span.start < end and span.end > self.num_computed]
