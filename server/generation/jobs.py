"""What to ask of the engine."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from sightserve.engines.chat_template import Turn
from sightserve.engines.contract import Constraint, Request, Sampling, Stopping, TokenLogprobs, ToolSyntax
from sightserve.engines.errors import RequestError, TemplateRefusal
from sightserve.engines.schemas.limits import Work
from sightserve.server.generation.descriptions import fields_of, key_meanings, note_on
from sightserve.server.generation.messages import Conversation, Loaded
from sightserve.server.generation.prompting import PromptWriter
from sightserve.server.tools.calls import CallFormat
from sightserve.server.tools.history import native_turns, plain_turns
from sightserve.server.tools.native import NativeFormat, definition_of
from sightserve.server.tools.picking import Picking
from sightserve.server.tools.toolbox import Tool, Toolbox
from sightserve.server.tools.wording import note_on_calls


@dataclass(frozen=True)
class Brief:
    """A request that has been understood, before its media are loaded."""

    conversation: Conversation
    blank: Request

    def __post_init__(self) -> None:
        check_confidence(self.blank, self.conversation.toolbox is not None)

    @property
    def num_answers(self) -> int:
        return self.blank.num_choices

    @property
    def text_length(self) -> int:
        messages, toolbox = self.conversation.messages, self.conversation.toolbox
        texts = [part for message in messages for part in (*message.parts, message.source)]
        texts += [text for message in messages for call in message.calls for text in call]
        texts += [tool.description for tool in toolbox.tools] if toolbox else []
        return sum(len(text) for text in texts if isinstance(text, str))


@dataclass(frozen=True)
class Job:
    requests: list[Request]  # whose choices are numbered one after the other
    call_format: CallFormat | None = None  # if the answers may be calls
    text_schema: Constraint | None = None  # for those that then are not

    @property
    def num_answers(self) -> int:
        return sum(request.num_choices for request in self.requests)

    @property
    def text_length(self) -> int:
        return max(len(request.prompt) if isinstance(request.prompt, str) else 0 for request in self.requests)


@dataclass(frozen=True)
class Question:
    """A request whose answer decides what the job is."""

    request: Request
    job_after: Callable[[list[TokenLogprobs]], Job]


def check_confidence(request: Request, has_tools: bool = False) -> None:
    is_json = request.constraint and request.constraint.kind == "json"
    if request.wants_odds and not (has_tools or is_json):
        raise RequestError("'field_confidence' needs a JSON schema, JSON mode or tools.", "field_confidence")


class Planner:
    def __init__(self, brief: Brief, media: Loaded, writer: PromptWriter) -> None:
        conversation, blank = brief.conversation, brief.blank
        self._conversation = conversation
        self._blank = replace(blank, starts_at=conversation.starts_at)
        self._writer = writer
        self._media = media
        self._turns = plain_turns(conversation.messages, media)

    def plan(self) -> Job | Question:
        if syntax := self._usable_syntax():
            with suppress(TemplateRefusal):  # our own wording asks less of a template
                return self._in_syntax(syntax)
        if not (toolbox := self._conversation.toolbox):
            return self._text(self._turns)
        if toolbox.is_required and len(toolbox.tools) == 1:
            return self._calls(toolbox.tools, toolbox.is_parallel)
        return self._which_tools(toolbox)

    def _usable_syntax(self) -> ToolSyntax | None:
        conversation, constraint = self._conversation, self._blank.constraint
        if conversation.starts_at == "message" and conversation.messages[-1].calls:
            return None  # the answer would start inside the syntax
        may_be_text = conversation.toolbox and not conversation.toolbox.is_required
        if may_be_text and constraint and constraint.kind != "json":
            return None  # such text could spell a call that no schema has checked
        return self._writer.tool_syntax

    def _in_syntax(self, syntax: ToolSyntax) -> Job:
        turns = native_turns(self._conversation.messages, self._media, syntax)
        if not (toolbox := self._conversation.toolbox):
            return self._text(turns)
        schema = None if toolbox.is_required else self._blank.constraint
        call_format = NativeFormat(toolbox.tools, toolbox.is_parallel, syntax, toolbox.is_required, schema)
        fields, definitions = fields_of(schema), [*map(definition_of, toolbox.tools)]
        request = replace(
            self._blank,
            prompt=self._writer.write(turns, self._conversation, note_on(fields), definitions),
            constraint=self._checking_all(call_format.constraint()),
            key_meanings=key_meanings(fields),
        )
        return Job([request], call_format, schema)

    def _text(self, turns: list[Turn]) -> Job:
        fields = fields_of(self._blank.constraint)
        prompt = self._writer.write(turns, self._conversation, note_on(fields))
        return Job([replace(self._blank, prompt=prompt, key_meanings=key_meanings(fields))])

    def _calls(self, tools: list[Tool], is_parallel: bool) -> Job:
        call_format, work = CallFormat(tools, is_parallel), Work()
        fields = [fields_of(tool.arguments, work) for tool in tools]
        request = replace(
            self._blank,
            prompt=self._writer.write(self._turns, self._conversation, note_on_calls(call_format, fields)),
            constraint=self._checking_all(call_format.constraint()),
            sampling=replace(self._blank.sampling, ends_greedily=True),  # a chance call would be carried out
            key_meanings=key_meanings(field for own in fields for field in own),
        )
        return Job([request], call_format)

    def _which_tools(self, toolbox: Toolbox) -> Question:
        picking = Picking(toolbox)
        request = replace(
            self._blank,
            prompt=self._writer.write(picking.turns(self._turns), self._conversation),
            constraint=self._checking_all(picking.constraint()),
            sampling=Sampling(temperature=0),
            stopping=Stopping(),
            num_choices=1,
            top_logprobs=0,
            wants_odds=False,
        )

        def job_after(answer: list[TokenLogprobs]) -> Job:
            if tools := picking.picked(answer):
                return self._calls(tools, toolbox.is_parallel)
            if toolbox.is_required:  # the context ended within the first name
                message = "The messages and tools leave no room for a call."
                raise RequestError(message, "messages", "context_length_exceeded")
            return self._text(self._turns)

        return Question(request, job_after)

    def _checking_all(self, constraint: Constraint) -> Constraint:
        """Parts are compiled even if unused, so a bad schema is refused whichever way the model goes."""
        for_text = {"text": self._blank.constraint} if self._blank.constraint else {}
        return replace(constraint, parts={**constraint.parts, **for_text})
