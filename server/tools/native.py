"""Calls in the syntax that a model was trained on, where its chat template shows one."""

import json
import re
from dataclasses import dataclass

from sightserve.engines.chat_template import Definition
from sightserve.engines.contract import CALLS_OPENED, Constraint, ToolSyntax
from sightserve.engines.errors import reading_constraint
from sightserve.engines.schemas.limits import checked_json
from sightserve.server.tools.calls import MAX_CALLS, NAME, CallFormat, Openings, parts_for
from sightserve.server.tools.toolbox import Tool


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
        return NAME + re.escape(self.syntax.middle)

    @property
    def openings(self) -> Openings | None:
        if self.is_required:
            return None
        if self.schema:  # whose answers may start like a head, and quote the opener
            return Openings((self.syntax.opener,))
        return Openings(() if self.syntax.needs_opener else self.syntax.heads, self.syntax.opener)

    def constraint(self) -> Constraint:
        syntax, parts = self.syntax, parts_for(self.tools)
        calls = [
            f"{json.dumps(tool.name)} {self._one_of(syntax.middle)} @{rule}"
            for tool, rule in zip(self.tools, parts, strict=True)
        ]
        joint = self._one_of(*syntax.joints)
        more = f" ({joint} head call){{0,{MAX_CALLS - 1}}}"
        if (
            not syntax.needs_opener
        ):  # a joint may come in the last token of a call, and must not force another
            more += f" {joint}?"
        rules = [
            *self._opening_rules(),
            f"head: {self._one_of(*syntax.heads)}",
            "calls: call" + more * (self.is_parallel and bool(syntax.joints)),
            f"call: ({' | '.join(calls)}) {self._one_of(syntax.tail)}",
        ]
        return Constraint(
            "grammar",
            "\n".join(rules),
            "tools",
            parts | ({"text": self.schema} if self.schema else {}),
            spelt_ids=frozenset(syntax.token_ids.values()),
            starts_free=not (self.is_required or self.schema),
        )

    def _opening_rules(self) -> list[str]:
        """All up to the first name. They must agree with `openings`."""
        syntax, opener = self.syntax, self._one_of(self.syntax.opener)
        opened = f'opened[capture="{CALLS_OPENED}"]'
        if self.is_required:
            return ["start: opened calls", f"{opened}: {opener}{'' if syntax.needs_opener else '?'} head"]
        if self.schema:
            return ["start: @text | opened head calls", f"{opened}: {opener}"]
        # A lazy terminal ends the prose as soon as it matches, so that no call can pass for prose.
        earlier = f"(PROSE? <[{','.join(map(str, syntax.prose_ids))}]>)* " * bool(syntax.prose_ids)
        ways = [f"{earlier}(spelt | PROSE? {opener}) head", *["bare"] * (not syntax.needs_opener)]
        return [
            f"start: {earlier}PROSE? | opened calls",
            f"{opened}: {' | '.join(ways)}",
            f"spelt[lazy]: PROSE? {json.dumps(syntax.opener)}",
            f"bare[lazy]: {' | '.join(map(json.dumps, syntax.heads))}",
            "PROSE: /(?s:.+)/",
        ]

    def _one_of(self, *texts: str) -> str:
        """As Lark, with the control tokens by id."""
        ids = self.syntax.token_ids
        names = re.compile(f"({'|'.join(map(re.escape, ids)) or '(?!)'})")
        options = [
            " ".join(f"<[{ids[s]}]>" if s in ids else json.dumps(s) for s in names.split(text) if s) or '""'
            for text in texts
        ]
        return f"({' | '.join(options)})"
