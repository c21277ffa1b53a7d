"""Calls in the syntax that a model was trained on, where its chat template shows one."""

import json
import re
from dataclasses import dataclass

from sightserve.engines.chat_template import Definition
from sightserve.engines.contract import CALLS_OPENED, Constraint, ToolSyntax
from sightserve.engines.errors import reading_constraint
from sightserve.engines.schemas.limits import checked_json
from sightserve.server.tools.calls import GAP, MAX_CALLS, NAME, CallFormat, Openings, parts_for
from sightserve.server.tools.toolbox import Tool

CAPTURED = f'[capture="{CALLS_OPENED}"]'


def definition_of(tool: Tool) -> Definition:
    with reading_constraint(tool.arguments.param):
        return Definition(tool.name, tool.description, checked_json(tool.arguments.source))


@dataclass(frozen=True)
class NativeFormat(CallFormat):
    syntax: ToolSyntax
    is_required: bool
    schema: Constraint | None  # that an answer without calls must fit

    @property
    def heading(self) -> str:
        return f"{NAME}(?:{'|'.join(map(re.escape, self.syntax.middles))})"

    @property
    def openings(self) -> Openings | None:
        if self.is_required:
            return None
        if self.schema:  # whose answers may start like a head, and quote the opener
            return Openings((self.syntax.opener,))
        return Openings(tuple(bare for tool in self.tools for bare in self._bare(tool)), self.syntax.opener)

    def constraint(self) -> Constraint:
        syntax, parts = self.syntax, parts_for(self.tools)
        names = {part: json.dumps(f'{tool.name}"') for part, tool in zip(parts, self.tools, strict=True)}
        rules = [
            *self._start(list(parts)),
            f"opener: {self._one_of(syntax.opener)}",
            f"head: {self._one_of(*syntax.heads)}",
            "call: " + " | ".join(f"{name} middle @{part} tail" for part, name in names.items()),
            f"middle{CAPTURED}: {self._one_of(*(m[1:] for m in syntax.middles))}",  # the name took the quote
            f"tail: {self._one_of(syntax.tail)}",
            f"more: {self._more()}",
        ]
        return Constraint(
            "grammar",
            "\n".join(rules),
            "tools",
            parts | ({"text": self.schema} if self.schema else {}),
            spelt_ids=frozenset(syntax.token_ids.values()),
            starts_free=not (self.is_required or self.schema),
        )

    def _start(self, parts: list[str]) -> list[str]:
        """These rules must agree with `openings`."""
        if self.is_required:
            return [f"start: opener{'' if self.syntax.needs_opener else '?'} head call more"]
        if self.schema:
            return ["start: @text | opened head call more", f"opened{CAPTURED}: opener"]
        return self._free_start(parts)

    def _free_start(self, parts: list[str]) -> list[str]:
        """Any text, until the opener and a brace, or a bare call at the very start."""
        syntax = self.syntax
        # Of two terminals that hold the same token, llguidance follows only one. So the opener has its own.
        in_prose = [f"<[{','.join(map(str, syntax.prose_ids))}]>"] * bool(syntax.prose_ids)
        in_prose += ["opener"] * (syntax.needs_opener and syntax.opener in syntax.token_ids)
        earlier = f"(PROSE? ({' | '.join(in_prose)}))* " * bool(in_prose)
        ways = [f"{earlier}(PROSE? | (spelt | PROSE? opener brace) rest call more)"]
        # A lazy terminal ends the prose as soon as it matches, so that no call can pass for prose.
        rules = [
            "PROSE: /(?s:.+)/",
            f'brace[lazy]: /{GAP}/ "{{"',
            f'spelt[lazy]: PROSE? {json.dumps(syntax.opener)} /{GAP}/ "{{"',
            f"rest: {self._one_of(*(head.partition('{')[2] for head in syntax.heads))}",
        ]
        for part, tool in zip(parts, self.tools, strict=True):
            if bare := self._bare(tool):
                ways.append(f"bare-{part} middle @{part} tail more")
                rules.append(f"bare-{part}[lazy]: {' | '.join(map(json.dumps, bare))}")
        return [f"start: {' | '.join(ways)}", *rules]

    def _bare(self, tool: Tool) -> list[str]:
        """What opens a call without the opener. It takes a known name, since other JSON starts alike."""
        return [] if self.syntax.needs_opener else [f'{head}{tool.name}"' for head in self.syntax.heads]

    def _more(self) -> str:
        if not (self.is_parallel and self.syntax.joints):
            return '""'
        joint = self._one_of(*self.syntax.joints)
        opener = f"(opener | {json.dumps(self.syntax.opener)})" * self.syntax.needs_opener
        # Models also write a joint after their last call, so it must not force another.
        return f"({joint} {opener} head call){{0,{MAX_CALLS - 1}}} {joint}?"

    def _one_of(self, *texts: str) -> str:
        """As Lark, with the control tokens by id."""
        ids = self.syntax.token_ids
        names = re.compile(f"({'|'.join(map(re.escape, ids)) or '(?!)'})")
        options = [
            " ".join(f"<[{ids[s]}]>" if s in ids else json.dumps(s) for s in names.split(text) if s) or '""'
            for text in texts
        ]
        return f"({' | '.join(options)})"
