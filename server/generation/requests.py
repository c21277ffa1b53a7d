"""The shared options, as an engine's request."""

import secrets

from sightserve.engines.contract import Constraint, Request, Sampling, Stopping
from sightserve.engines.errors import RequestError
from sightserve.server.generation.options import Options
from sightserve.server.generation.unsupported import check_other_fields

CACHE_KEY_LENGTH = 1024  # the rest of a longer one is not looked at


def blank_request(
    options: Options,
    constraint: Constraint | None,
    top_logprobs: int | None,
    default_limit: int | None = None,
) -> Request:
    """Everything but its id and its prompt."""
    check_other_fields(options.model_extra or {})
    return Request(
        id="",
        prompt="",
        sampling=_sampling(options),
        stopping=_stopping(options, default_limit),
        constraint=constraint,
        num_choices=options.n,
        top_logprobs=top_logprobs,
        spell_special_tokens=not options.skip_special_tokens,
        cache_scope=options.cache_salt if options.cache_prompt else secrets.token_hex(16),
        cache_key=options.prompt_cache_key[:CACHE_KEY_LENGTH],
        priority=options.priority,
        wants_odds=options.field_confidence,
    )


def _sampling(options: Options) -> Sampling:
    return Sampling(
        temperature=options.temperature,
        top_p=options.top_p,
        top_k=max(options.top_k, 0),
        min_p=options.min_p,
        frequency_penalty=options.frequency_penalty,
        presence_penalty=options.presence_penalty,
        repetition_penalty=options.repetition_penalty or options.repeat_penalty,
        logit_bias=options.logit_bias,
        seed=options.seed,
    )


def _stopping(options: Options, default_limit: int | None) -> Stopping:
    max_tokens = options.max_completion_tokens or options.max_output_tokens or options.max_tokens
    max_tokens = max_tokens or (default_limit if options.n_predict < 0 else options.n_predict)
    if max_tokens == 0:
        raise RequestError("'n_predict' must be at least 1, or -1 for no limit.", "n_predict")
    if max_tokens and options.min_tokens > max_tokens:
        raise RequestError(f"'min_tokens' is above the limit of {max_tokens} tokens.", "min_tokens")
    return Stopping(
        max_tokens=max_tokens,
        min_tokens=options.min_tokens,
        strings=tuple(filter(None, options.stop)),
        keep_string=options.include_stop_str_in_output,
        token_ids=frozenset(options.stop_token_ids),
        ignore_eos=options.ignore_eos,
    )
