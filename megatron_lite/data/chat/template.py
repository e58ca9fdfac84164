"""A tokenizer's chat template: what it renders, and how it opens and closes a reply."""

from __future__ import annotations

import bisect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from megatron_lite.data.chat.sandbox import SandboxedTemplate
from megatron_lite.data.chat.sources import own_templates
from megatron_lite.data.tokenizer import HuggingFaceTokenizer
from megatron_lite.errors import DataError

Message = dict[str, Any]

# Unicode's noncharacters, which are set aside for a program's internal use.
PLACEHOLDER = "\ufdd0\ufdd1"
_QUESTION = "\ufdd2"
_OWN_TEMPLATE = "the tokenizer's chat template"


def template_origin(flag_value: str | None) -> str:
    """What messages call the template of a run that has this --chat-template."""
    return f"--chat-template {flag_value}" if flag_value else _OWN_TEMPLATE


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many items two texts, or two lists, share at their start. Bisection leaves the comparing to C."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


class ReplyFrame(NamedTuple):
    """The text that a template puts around a reply.

    Attributes:
        header: The generation prompt.
        lead: What comes between the header and a last reply, such as an empty reasoning block.
        terminators: What ends the last reply, and an earlier one. Either may be empty.
        stop_token: The tokenizer's added token that ends the last reply, if one does.
    """

    header: str
    lead: str
    terminators: tuple[str, str]
    stop_token: str | None


class ChatTemplate:
    """Gives the text that `apply_chat_template` of `transformers` gives."""

    def __init__(self, tokenizer: HuggingFaceTokenizer, origin: str = _OWN_TEMPLATE) -> None:
        sources = own_templates(tokenizer)
        if "default" not in sources:
            raise DataError(
                "The tokenizer has no chat template, as is usual for a base model. Give one with "
                "--chat-template: chatml, llama3, or a Jinja file."
            )
        self.origin = origin
        self.source = sources["default"]
        self._default = SandboxedTemplate(self.source, origin)
        self._for_tools = SandboxedTemplate(sources["tool_use"], origin) if "tool_use" in sources else self._default
        self._words = frozenset(re.findall(r"\w+", "\n".join(sources.values())))
        added = sorted(filter(str.strip, tokenizer.added_tokens), key=len, reverse=True)
        self._any_added_token = "|".join(map(re.escape, added)) or "(?!)"
        named = {key: tokenizer.named_token(key) for key in tokenizer.settings if key.endswith("_token")}
        self._special_tokens = {key: token for key, token in named.items() if token is not None}

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = False,
    ) -> str:
        given = {"tools": None, "documents": None, **self._special_tokens, **(variables or {})}
        template = self._for_tools if given["tools"] else self._default
        return template.render({**given, "messages": list(messages), "add_generation_prompt": add_generation_prompt})

    def reads(self, name: str) -> bool:
        """Whether the template's source has this word at all."""
        return name in self._words

    def leading_token(self, text: str) -> str | None:
        """The tokenizer's added token that `text` starts with, if there is one."""
        match = re.match(self._any_added_token, text)
        return match.group() if match else None

    def trailing_token(self, text: str) -> str | None:
        """The tokenizer's added token that `text` ends with, if there is one."""
        match = re.search(rf"(?:{self._any_added_token})\Z", text)
        return match.group() if match else None

    @cached_property
    def frame(self) -> ReplyFrame:
        """The frame of a reply when the template is given no variables."""
        return self.frame_with({})

    def frame_with(self, variables: Mapping[str, Any]) -> ReplyFrame:
        """Learned by rendering short conversations whose replies are placeholders."""
        render = partial(self.render, variables=variables)
        question = {"role": "user", "content": _QUESTION}
        reply = {"role": "assistant", "content": PLACEHOLDER}
        before, found, after = render([question, reply]).rpartition(PLACEHOLDER)
        if not found:
            raise DataError(
                f"{self.origin} does not render the assistant's reply. Give a --chat-template that loops over "
                "`messages` and prints the content of each."
            )
        prompt = render([question], add_generation_prompt=True)
        header = prompt[common_length(prompt, render([question])) :]
        lead = before[len(prompt) :] if header and before.startswith(prompt) else ""

        last = re.match(f"(.*?)({self._any_added_token})", after, re.DOTALL)
        ending = last.group() if last else after.rstrip() or after
        try:
            between = render([question, reply, question, {**reply, "content": "."}]).partition(PLACEHOLDER)[2]
        except DataError:  # A template may be for one exchange only.
            between = ""
        if between.startswith(ending):
            earlier = ending
        elif last and (token := self._closing_token(between, prompt)):
            earlier = token
        else:
            earlier = ending[: common_length(last[1] if last else ending, between)]
        return ReplyFrame(header, lead, (ending, earlier), last[2] if last else None)

    def _closing_token(self, between: str, prompt: str) -> str | None:
        """The token that follows an earlier reply, unless all it does is to open the next turn."""
        match = re.match(rf"\s*({self._any_added_token})", between)
        if match and (match[1] not in prompt or _QUESTION + match.group() in prompt):
            return match.group()
        return None
