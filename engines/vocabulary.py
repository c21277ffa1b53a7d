"""Text to token ids, and token ids to bytes."""

import json
import re
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from sightserve.engines.errors import StartupError
from sightserve.engines.model_files import read_json
from sightserve.engines.prompt import BREAK, Text
from sightserve.engines.punctuation import Punctuation

# In llguidance's copy of the tokenizer, control tokens carry this non-character in their names. It would
# otherwise force the control token wherever a grammar spells one out, and then refuse to consume it.
GRAMMAR_MARK = "\ufdd0"
# Gemma has tokens for these, which are text like any other.
_HTML_TAG = re.compile(
    "</?(a|b|bbox|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|su[bp]"
    "|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


class Vocabulary:
    """A checkpoint's tokenizer, with its control tokens renamed so that no typed text can spell one."""

    def __init__(
        self, folder: Path, definition: dict[str, Any], size: int, stop_tokens: Iterable[int | str]
    ) -> None:
        definition = _completed(definition, folder)
        added = definition["added_tokens"]
        control = {token["content"]: token["id"] for token in added if _is_control(token)}
        self.size = size
        self.control_ids = frozenset(control.values())
        self.stop_ids = frozenset(
            control.get(token, token) for token in stop_tokens if token in control or isinstance(token, int)
        )
        if not self.stop_ids:
            raise StartupError(f"{folder} names no end-of-text token.")

        self._mark = secrets.token_hex(16)
        self._tokenizer = Tokenizer.from_str(_with_marked_names(definition, control, self._mark))
        longest_first = sorted(control, key=len, reverse=True)
        self._control_names = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

        num_tokens = max(self._tokenizer.get_vocab().values()) + 1
        # llguidance takes any added token in angle brackets for a special one.
        words = definition["model"]["vocab"]
        kept = [t for t in added if _is_control(t) or not (t["content"][0] == "<" and t["content"] in words)]
        plain = definition | {"post_processor": None, "added_tokens": kept}
        self.for_grammars = LLTokenizer(
            _with_marked_names(plain, control, GRAMMAR_MARK),
            n_vocab=max(size, num_tokens),
            eos_token=sorted(self.stop_ids),
        )
        self.num_ids = min(num_tokens, size)  # further logits pad the head and stand for nothing
        self.special_ids = frozenset(t["id"] for t in added if t["special"]) | self.stop_ids
        self._control_bytes = {token_id: name.encode() for name, token_id in control.items()}
        self.punctuation = Punctuation([self.bytes_of(token_id) for token_id in range(size)], self.stop_ids)
        self.adds_space = any(
            step.get("type") in ("Strip", "Metaspace") for step in _decoder_steps(definition)
        )

    def encode(self, stretches: Iterable[Text], as_document: bool = False) -> list[int]:
        """A document gets the tokens that the tokenizer puts around any text, such as an opening one."""
        runs: list[list[str]] = [[]]
        for text, is_typed in stretches:
            first, *others = [text] if is_typed else map(self._with_control_tokens, text.split(BREAK))
            runs[-1].append(first)
            runs += ([other] for other in others)
        # Unlike `encode`, the batch call lets go of the GIL, which the step loop needs.
        texts, encode = [*map("".join, runs)], self._tokenizer.encode_batch_fast
        encoded = encode(texts[:1], add_special_tokens=as_document) + encode(
            texts[1:], add_special_tokens=False
        )
        return [token_id for run in encoded for token_id in run.ids]

    def encode_after_token(self, stretches: Iterable[Text]) -> list[int]:
        """As after a control token, where tokenizers do not put the space that they put first in a text."""
        return self.encode([Text(self._control_bytes[min(self.control_ids)].decode()), *stretches])[1:]

    def encode_within_answer(self, text: str) -> list[int]:
        """Tokens that spell just this text, without the space that some tokenizers put first."""
        return self.for_grammars.tokenize_str(text.replace(GRAMMAR_MARK, ""))

    def bytes_of(self, token_id: int) -> bytes:
        if self.num_ids <= token_id < self.size:
            return b""
        return self._control_bytes.get(token_id) or self.for_grammars.decode_bytes([token_id])

    def _with_control_tokens(self, text: str) -> str:
        return self._control_names.sub(lambda name: _marked(name[0], self._mark), text)


class ControlToken(NamedTuple):
    id: int
    is_special: bool  # left out of answers


def control_tokens(folder: Path) -> dict[str, ControlToken]:
    """By name. Far quicker than building a vocabulary."""
    added = _added_tokens(folder, read_json(folder / "tokenizer.json", optional=True))
    return {t["content"]: ControlToken(t["id"], t["special"]) for t in added if _is_control(t)}


def _is_control(token: dict[str, Any]) -> bool:
    name = token["content"]
    return bool(token["special"] or (re.fullmatch("<.+>", name) and not _HTML_TAG.fullmatch(name)))


def _completed(definition: dict[str, Any], folder: Path) -> dict[str, Any]:
    if definition["model"].get("type", "BPE") != "BPE":
        raise StartupError(f"{folder / 'tokenizer.json'} is not a BPE tokenizer, the only kind supported.")
    return definition | {
        "added_tokens": _added_tokens(folder, definition),
        "truncation": None,
        "padding": None,
    }


def _added_tokens(folder: Path, definition: dict[str, Any]) -> list[dict[str, Any]]:
    added = {token["id"]: token for token in definition.get("added_tokens", [])}
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    for token_id, token in settings.get("added_tokens_decoder", {}).items():
        added.setdefault(int(token_id), {"id": int(token_id), **token})
    return [added[token_id] for token_id in sorted(added)]


def _marked(name: str, mark: str) -> str:
    return f"<{mark}{name}>"


def _with_marked_names(definition: dict[str, Any], control: dict[str, int], mark: str) -> str:
    vocab, added = dict(definition["model"]["vocab"]), []
    for token in definition["added_tokens"]:
        if (name := token["content"]) in control:
            vocab.pop(name, None)
            name = _marked(name, mark)
        vocab[name] = token["id"]  # or the library would number added tokens afresh
        added.append(token | {"content": name})
    return json.dumps(definition | {"added_tokens": added, "model": definition["model"] | {"vocab": vocab}})


def _decoder_steps(definition: dict[str, Any]) -> list[dict[str, Any]]:
    decoder = definition.get("decoder") or {}
    steps: list[dict[str, Any]] = decoder.get("decoders", [decoder])
    return steps
