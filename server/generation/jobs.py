"""What to ask of the engine."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from sightserve.engines.contract import Constraint, Request, Sampling, Stopping
from sightserve.engines.errors import RequestError
from sightserve.server.generation.descriptions import fields_of, key_meanings, note_on
from sightserve.server.generation.messages import Conversation
from sightserve.server.generation.prompting import PromptWriter
from sightserve.server.tools.calls import CallFormat
from sightserve.server.tools.toolbox import Toolbox
from sightserve.server.tools.wording import asking_which_tool, name_for_no_tool, note_on_calls

# The grammar makes the model give some name. It counts only if the model might have given it unforced.
LEAST_LOGPROB_TO_CALL = math.log(0.25)


@dataclass(frozen=True)
class Job:
    requests: list[Request]  # whose choices are numbered one after the other
    call_format: CallFormat | None = None  # if the answers are calls


@dataclass(frozen=True)
class Question:
    """A request whose answer, with that answer's logprob, decides what the job is."""

    request: Request
    job_after: Callable[[str, float], Job]


def check_confidence(request: Request, has_tools: bool = False) -> None:
    if (
        request.wants_odds
        and not has_tools
        and not (request.constraint and request.constraint.kind == "json")
    ):
        raise RequestError("'field_confidence' needs a JSON schema, JSON mode or tools.", "field_confidence")


class Planner:
    def __init__(self, conversation: Conversation, blank: Request, writer: PromptWriter) -> None:
        check_confidence(blank, conversation.toolbox is not None)
        self._conversation = conversation
        self._blank = replace(blank, starts_at=conversation.starts_at)
        self._writer = writer
        self._turns = writer.turns_of(conversation.messages)

    def plan(self) -> Job | Question:
        if not (toolbox := self._conversation.toolbox):
            return self._text()
        return self._calls(toolbox) if toolbox.is_required else self._which_tool(toolbox)

    def _text(self) -> Job:
        fields = fields_of(self._blank.constraint)
        prompt = self._writer.write(self._turns, self._conversation, note_on(fields))
        return Job([replace(self._blank, prompt=prompt, key_meanings=key_meanings(fields))])

    def _calls(self, toolbox: Toolbox, first: str | None = None) -> Job:
        call_format = CallFormat(toolbox.tools, toolbox.is_parallel, first)
        fields = [fields_of(tool.arguments) for tool in toolbox.tools]
        request = replace(
            self._blank,
            prompt=self._writer.write(self._turns, self._conversation, note_on_calls(call_format, fields)),
            constraint=self._checking_all(call_format.constraint()),
            key_meanings=key_meanings(field for own in fields for field in own),
        )
        return Job([request], call_format)

    def _which_tool(self, toolbox: Toolbox) -> Question:
        """Asked apart, so that an answer without a call is the very one that no tools would have given."""
        names = json.dumps([name_for_no_tool(toolbox.tools), *(tool.name for tool in toolbox.tools)])
        choice = Constraint("choice", names, "tools", CallFormat(toolbox.tools, False).parts())
        request = replace(
            self._blank,
            prompt=self._writer.write(asking_which_tool(toolbox.tools, self._turns), self._conversation),
            constraint=self._checking_all(choice),
            sampling=Sampling(temperature=0),
            stopping=Stopping(),
            num_choices=1,
            top_logprobs=0,
            wants_odds=False,
        )

        def job_after(name: str, logprob: float) -> Job:
            is_call = logprob >= LEAST_LOGPROB_TO_CALL and any(tool.name == name for tool in toolbox.tools)
            return self._calls(toolbox, name) if is_call else self._text()

        return Question(request, job_after)

    def _checking_all(self, constraint: Constraint) -> Constraint:
        """Parts are compiled even if unused, so a bad schema is refused whichever way the model goes."""
        for_text = {"text": self._blank.constraint} if self._blank.constraint else {}
        return replace(constraint, parts={**constraint.parts, **for_text})
