"""Learns how a template wants roles, tool calls and reasoning spelled, and spells conversations that way.

Templates disagree: one joins `arguments` to a string and the next walks its keys; one prints a call only
if `content` is None and the next fails on None. Each question is put to the template once, when a
record first raises it, by rendering a short conversation.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from megatron_lite.data.chat.calls import Call
from megatron_lite.data.chat.conversation import Conversation
from megatron_lite.data.chat.messages import REASONING_KEYS, Turn, with_reasoning_apart
from megatron_lite.data.chat.template import PLACEHOLDER, ChatTemplate, Message, common_length
from megatron_lite.errors import DataError

_ID_LENGTH = 9  # The only length that Mistral's templates take.
_QUESTION = {"role": "user", "content": "probe_question"}
_ANSWER = {"role": "assistant", "content": "probe_answer"}
_THOUGHT = "probe_thought"
_CALL = Call("probe_tool", {"probe_key": "probe_value"}, id="probe0001")


class _CallForm(NamedTuple):
    """`no_text` is what a reply that only calls has for content."""

    as_string: bool
    no_text: Message


def think_block(reasoning: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>\n\n"


class Dialect:
    """A template under one choice of `chat_template_kwargs`."""

    def __init__(self, template: ChatTemplate, settings: Mapping[str, Any]) -> None:
        self.template = template
        self._settings = settings
        self.frame = template.frame_with(settings) if settings else template.frame

    def adapted(self, conversation: Conversation) -> Conversation:
        """The conversation with the roles, ids and place for reasoning that the template knows."""
        turns: list[Turn] = []
        for turn in conversation.turns:
            if turn.role == "developer" and not self._prints_developer:
                turn = replace(turn, role="system")
            if turn.role == "assistant" and (turn.reasoning or "</think>" in turn.text):
                turn = self._with_reasoning_in_place(turn)
            if turns and self._continues(turns[-1], turn):
                turns[-1] = replace(turns[-1], calls=[*turns[-1].calls, *turn.calls])
            else:
                turns.append(turn)
        if any(turn.calls for turn in turns):
            turns = self._linked(turns)
        tools = conversation.tools
        if tools and not self._takes_bare_tools:
            tools = [_with_defaults(tool) for tool in tools]
        return conversation._replace(turns=turns, tools=tools)

    def render(self, conversation: Conversation) -> str:
        variables = {**self._settings, "tools": conversation.tools or None, "documents": conversation.documents or None}
        return self.template.render([self._message(turn) for turn in conversation.turns], variables)

    def _message(self, turn: Turn) -> Message:
        message = {"role": self._result_role if turn.role == "tool" else turn.role, "content": turn.text, **turn.others}
        if turn.call_id is not None:
            message["tool_call_id"] = turn.call_id
        if turn.calls:
            message["tool_calls"] = [_spelled(call, as_string=self._wants_string(call)) for call in turn.calls]
            if not turn.text:
                del message["content"]
                message.update(self._call_form.no_text)
        if turn.reasoning:
            message.update(_reasoning(turn.reasoning, turn.text, as_part=self._reasoning_place == "part"))
        return message

    def _try(self, *messages: Message, tools: Any = None) -> str:
        """The rendering, which is empty if the template refuses."""
        try:
            return self.template.render(messages, {**self._settings, "tools": tools})
        except DataError:
            return ""

    # Roles

    @cached_property
    def _prints_developer(self) -> bool:
        return "probe_rule" in self._try({"role": "developer", "content": "probe_rule"}, _QUESTION, _ANSWER)

    @cached_property
    def _result_role(self) -> str:
        for role in ("tool", "ipython", "function", "observation"):
            if "probe_result" in self._exchange(_CALL, role=role, name=_CALL.name):
                return role
        return "tool"

    # Tools

    def _calling(self, *calls: Call, form: _CallForm | None = None) -> Message:
        form = form or self._call_form
        spelled = [_spelled(call, as_string=form.as_string) for call in calls]
        return {"role": "assistant", **form.no_text, "tool_calls": spelled}

    def _exchange(self, call: Call, **result_keys: str) -> str:
        result = {"role": "tool", "content": "probe_result", **result_keys}
        if call.id is not None:
            result["tool_call_id"] = call.id
        return self._try(_QUESTION, self._calling(call), result, _ANSWER)

    @cached_property
    def _call_form(self) -> _CallForm:
        no_texts: tuple[Message, ...] = ({"content": ""}, {}, {"content": None})
        return min((_CallForm(*choice) for choice in product((False, True), no_texts)), key=self._flaws)

    def _flaws(self, form: _CallForm) -> tuple[int, ...]:
        """What speaks against a form, the worst first."""
        text = self._try(_QUESTION, self._calling(_CALL, form=form))
        if _CALL.name not in text:
            return (1,)
        # Printed bare, an object comes out in Python's spelling. Through `tojson`, a string is escaped.
        is_garbled = repr(_CALL.arguments) in text or '\\"probe_key' in text
        is_unended = self.frame.terminators[0] not in text.rpartition(_CALL.name)[2]
        is_null = form.no_text == {"content": None}
        # The length tells whether empty content gets a frame of its own.
        return 0, "probe_value" not in text, is_garbled, is_unended, form.as_string, is_null, len(text)

    @cached_property
    def _prints_strings_as_they_are(self) -> bool:
        form = self._call_form._replace(as_string=True)
        return json.dumps(_CALL.arguments) in self._try(_QUESTION, self._calling(_CALL, form=form))

    @cached_property
    def _prints_objects_as_json(self) -> bool:
        """Gemma 4 and DeepSeek-V4 give an object a syntax of their own, which a string of JSON would bypass."""
        forms = (self._call_form, self._call_form._replace(as_string=True))
        usual, from_string = ("".join(self._try(_QUESTION, self._calling(_CALL, form=form)).split()) for form in forms)
        return usual == from_string

    def _wants_string(self, call: Call) -> bool:
        if call.written is not None and self._prints_strings_as_they_are:
            return isinstance(call.arguments, str) or self._prints_objects_as_json
        if isinstance(call.arguments, str) and call.written is not None:
            raise DataError(
                f"the 'arguments' of the call of {call.name[:40]!r} are a string that does not hold JSON. Write them "
                "as JSON"
            )
        return self._call_form.as_string

    @cached_property
    def drops_arguments(self) -> bool:
        text = self._try(_QUESTION, self._calling(_CALL))
        return _CALL.name in text and "probe_value" not in text

    @cached_property
    def _takes_bare_tools(self) -> bool:
        return bool(self._try(_QUESTION, _ANSWER, tools=[{"type": "function", "function": {"name": _CALL.name}}]))

    @cached_property
    def _holds_text_and_calls(self) -> bool:
        second = _CALL._replace(name="probe_second", id="probe0002")
        text = self._try(_QUESTION, {**self._calling(_CALL, second), "content": "probe_text"})
        return all(word in text for word in ("probe_text", _CALL.name, second.name))

    def _continues(self, previous: Turn, turn: Turn) -> bool:
        """ms-swift writes a reply's text, and each of its calls, as a message of its own."""
        if not turn.is_call_only or turn.text or turn.reasoning or turn.others:
            return False
        return previous.role == "assistant" and previous.weight == turn.weight and self._holds_text_and_calls

    @cached_property
    def _links(self) -> set[str]:
        """What the template needs to tie a result to its call: "ids", "short ids" and "names"."""
        named = {"role": self._result_role, "name": _CALL.name}
        whole = self._exchange(_CALL, **named)
        if not whole:
            return set()
        needs = set()
        # Ids that are never printed do no harm, and may tell the results of parallel calls apart.
        if self._exchange(_CALL._replace(id=None), **named) in ("", whole):
            needs.add("ids")
        if not self._exchange(_CALL._replace(id="call_with_a_long_id"), **named):
            needs.add("short ids")
        if not self._exchange(_CALL, role=self._result_role):
            needs.add("names")
        return needs

    def _linked(self, turns: Sequence[Turn]) -> list[Turn]:
        """A result that names no call answers the oldest open call of its tool, or else the oldest of all."""
        linked: list[Turn] = []
        waiting: list[tuple[Any, Call]] = []  # Each open call, after the id that the record gave it.
        for turn in turns:
            if turn.calls:
                calls = [self._with_id(call, turn, position) for position, call in enumerate(turn.calls)]
                if not (linked and linked[-1].calls):
                    waiting = []
                waiting += [(given.id, call) for given, call in zip(turn.calls, calls, strict=True)]
                turn = replace(turn, calls=calls)
            elif turn.role == "tool" and waiting:
                by_id = [entry for entry in waiting if turn.call_id is not None and entry[0] == turn.call_id]
                by_name = [entry for entry in waiting if entry[1].name == turn.others.get("name")]
                entry = (by_id or by_name or waiting)[0]
                waiting.remove(entry)
                if "ids" in self._links:
                    turn = replace(turn, call_id=entry[1].id)
                if "names" in self._links:
                    turn = replace(turn, others={"name": entry[1].name, **turn.others})
            linked.append(turn)
        return linked

    def _with_id(self, call: Call, turn: Turn, position: int) -> Call:
        is_missing = call.id is None and "ids" in self._links
        is_refused = "short ids" in self._links and not (isinstance(call.id, str) and len(call.id) == _ID_LENGTH)
        if not (is_missing or is_refused):
            return call
        seed = ascii((turn.number, position, call.name, call.arguments))
        return call._replace(id=hashlib.sha256(seed.encode()).hexdigest()[:_ID_LENGTH])

    # Reasoning

    @cached_property
    def _reasoning_place(self) -> str | None:
        """Where the template looks for a last reply's reasoning: under a "key", in a "part", or in the "text"."""
        if _THOUGHT in self._reasoned(as_part=False):
            return "key"
        text = self._reasoned(as_part=True)
        if _THOUGHT in text and _ANSWER["content"] in text and f"'{_THOUGHT}'" not in text and '"type"' not in text:
            return "part"
        text = self._reasoned_in_text
        if "</think>" in self.template.source and _THOUGHT in text and text.count("</think>") <= 1:
            return "text"
        return None

    def _reasoned(self, *, as_part: bool) -> str:
        return self._try(_QUESTION, {**_ANSWER, **_reasoning(_THOUGHT, _ANSWER["content"], as_part=as_part)})

    @cached_property
    def _reasoned_in_text(self) -> str:
        return self._try(_QUESTION, {**_ANSWER, "content": think_block(_THOUGHT) + _ANSWER["content"]})

    @cached_property
    def _misses_think_tags(self) -> bool:
        """Whether it has a form for reasoning, but would print a <think> block as a part of the answer."""
        if self._reasoning_place not in ("key", "part"):
            return False
        own = self._reasoned(as_part=self._reasoning_place == "part")
        return self._reasoned_in_text.count("</think>") > own.count("</think>")

    def _with_reasoning_in_place(self, turn: Turn) -> Turn:
        if turn.reasoning and self._reasoning_place == "text" and "</think>" not in turn.text:
            return replace(turn, text=think_block(turn.reasoning) + turn.text, reasoning="")
        if not turn.reasoning and turn.text.lstrip().startswith("<think>") and self._misses_think_tags:
            reasoning, answer = with_reasoning_apart(turn.text)
            return replace(turn, text=answer, reasoning=reasoning)
        return turn

    @property
    def has_room_for_think_block(self) -> bool:
        """Whether it has no form for reasoning, not even an empty block that says that there is none."""
        return self._reasoning_place is None and "</think>" not in self.frame.header + self.frame.lead

    # The end of a reply

    @cached_property
    def trailer(self) -> str:
        """What follows the last reply's terminator."""
        after = self._try(_QUESTION, {**_ANSWER, "content": PLACEHOLDER}).rpartition(PLACEHOLDER)[2]
        return after.removeprefix(self.frame.terminators[0])

    @cached_property
    def call_terminator(self) -> str | None:
        """The special token that ends a reply of calls, if other replies end in another: gpt-oss's <|call|>.

        A token that merely closes each call is none, since another call may follow it.
        """
        stop_token = self.frame.stop_token
        _, found, single = self._try(_QUESTION, self._calling(_CALL)).rpartition(_CALL.name)
        token = self.template.trailing_token(single.rstrip())
        if not (stop_token and found and token) or stop_token in single:
            return None
        second = _CALL._replace(id="probe0002")
        double = self._try(_QUESTION, self._calling(_CALL, second)).partition(_CALL.name)[2]
        if token in double.rstrip().removesuffix(token):
            return None
        return token

    @cached_property
    def turn_openers(self) -> tuple[str, str] | None:
        """If nothing ends a reply, as in GLM's templates: the special tokens that open the turn after a reply,
        and after a call. Such a model stops by writing one of them.
        """
        if self.frame.stop_token or self.frame.terminators[0].strip():
            return None
        after_reply = self._opener(self._try(_QUESTION, _ANSWER), self._try(_QUESTION, _ANSWER, _QUESTION, _ANSWER))
        if after_reply is None:
            return None
        answered = self._exchange(_CALL, role=self._result_role, name=_CALL.name)
        after_call = None
        if _CALL.name in answered:
            after_call = self._opener(self._try(_QUESTION, self._calling(_CALL)), answered, _CALL.name)
        return after_reply, after_call or after_reply

    def _opener(self, shorter: str, longer: str, word: str = _ANSWER["content"]) -> str | None:
        ending = shorter.partition(word)[2]
        onward = longer.partition(word)[2]
        return self.template.leading_token(onward[common_length(ending, onward) :].lstrip())


def _spelled(call: Call, *, as_string: bool) -> dict[str, Any]:
    arguments = call.arguments
    if as_string:
        arguments = call.written or json.dumps(arguments, ensure_ascii=False, default=str)
    spelled = {"type": "function", "function": {"name": call.name, "arguments": arguments}, **call.others}
    return spelled if call.id is None else {"id": call.id, **spelled}


def _reasoning(reasoning: str, text: str, *, as_part: bool) -> Message:
    if as_part:
        return {"content": [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]}
    return dict.fromkeys(REASONING_KEYS, reasoning)


def _with_defaults(tool: dict[str, Any]) -> dict[str, Any]:
    """OpenAI lets a tool go without a description or parameters."""
    if "function" not in tool:
        return tool
    function = dict(tool["function"])
    for key, default in (("description", ""), ("parameters", {"type": "object", "properties": {}})):
        if function.get(key) is None:
            function[key] = default
    return {**tool, "function": function}
