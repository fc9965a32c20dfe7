"""Finds an answer's text where the finished conversation does not start with its prompt, and places its reasoning."""

import re
from typing import NamedTuple

from torchtitan.data.chat.rendering import Renderer
from torchtitan.data.files.messages import MASKED, REASONING_FIELDS, THINK_END, THINK_START, Message
from torchtitan.data.files.remarks import Remark
from torchtitan.data.files.values import BadConversation

# A short conversation, which is rendered to learn how a template behaves.
PROBE_QUESTION = {"role": "user", "content": "Which?"}
PROBE_ANSWER = {"role": "assistant", "content": "Zebras"}

_ANCHOR = "Anchor7c1e09d4b35f"  # ordinary characters, so that every filter of a template leaves them alone
_EMPTY_THINKING = rf"({THINK_START}\s*)?({THINK_END}\s*)?"
_THINKING_PREFILL = re.compile(rf"{_EMPTY_THINKING}\Z")
_LEADING_EMPTY_THINKING = re.compile(rf"\A\s*({THINK_START}\s*)?{THINK_END}\s*")


class Turn(NamedTuple):
    prompt: str
    answer: str  # with the end of the turn


def turn_not_found(messages: list[Message]) -> BadConversation:
    return BadConversation(
        f"the assistant's turn cannot be found, as the template's text through message {len(messages)} does "
        "not start with its prompt for that message; mark the turn with {% generation %} in model.chat_template"
    )


def answer_after_other_prompt(renderer: Renderer, messages: list[Message], remarks: set[Remark]) -> str:
    """The text of the last message, as it should follow the prompt that inference would send.

    Mistral's templates move the system message, and those of reasoning models end the prompt inside a thinking block
    that their finished turns lack. An anchor at the end of the previous message aligns the two texts.
    """
    *history, previous, message = messages
    history.append({**previous, "content": (previous["content"] or "") + _ANCHOR})
    _, is_in_prompt, prompt_end = renderer.prompt(history).rpartition(_ANCHOR)
    prefill = next(_THINKING_PREFILL.finditer(prompt_end))[0]
    header = prompt_end.removesuffix(prefill)

    thought = ""
    if prefill and THINK_END not in prefill:
        thought, message = _take_reasoning(message, prefill, remarks)
    elif prefill:  # the prompt forbids reasoning, so the coverage check will report any as lost
        _, message = _take_reasoning(message, prefill, set())
    _, is_in_text, turn = renderer.render([*history, message]).text.rpartition(_ANCHOR)
    if not (is_in_prompt and is_in_text and turn.startswith(header)):
        raise turn_not_found(messages)
    answer = turn.removeprefix(header)
    return thought + (_LEADING_EMPTY_THINKING.sub("", answer) if prefill else answer)


def split_inline_reasoning(content: str) -> tuple[str, str]:
    """The reasoning that opens a message's content, without its tags, and the rest. The first tag may be missing."""
    reasoning, end, rest = content.partition(THINK_END)
    return (reasoning.lstrip().removeprefix(THINK_START), rest) if end else ("", content)


def needs_reasoning_field(renderer: Renderer) -> bool:
    """Whether the template puts the reasoning field in a thinking block, and writes that block before an inline one."""
    inline_content = f"{THINK_START}{_ANCHOR}{THINK_END}{PROBE_ANSWER['content']}"
    try:
        as_field = renderer.render([PROBE_QUESTION, PROBE_ANSWER | dict.fromkeys(REASONING_FIELDS, _ANCHOR)]).text
        inline = renderer.render([PROBE_QUESTION, PROBE_ANSWER | {"content": inline_content}]).text
    except BadConversation:
        return False
    return THINK_END in as_field.partition(_ANCHOR)[2] and inline.count(THINK_END) > as_field.count(THINK_END)


def with_reasoning_field(message: Message) -> Message:
    """Moves the thinking block that opens an answer to its field, unless that is taken or masks refer to the text."""
    content = message["content"] or ""
    has_block = message["role"] == "assistant" and content.lstrip().startswith(THINK_START) and THINK_END in content
    if not has_block or any(key in message for key in (*REASONING_FIELDS, MASKED)):
        return message
    reasoning, rest = split_inline_reasoning(content)
    return {**message, "content": rest.lstrip(), "reasoning_content": reasoning.strip()}


def _take_reasoning(message: Message, prefill: str, remarks: set[Remark]) -> tuple[str, Message]:
    """The text that continues and closes the prompt's thinking block, and the message without its reasoning."""
    plain = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    content = message["content"] or ""
    reasoning = message.get("reasoning_content", "")
    if not reasoning and THINK_END in content:
        reasoning, rest = split_inline_reasoning(content)
        answer = rest.lstrip()
        thought = reasoning.lstrip() if prefill[-1].isspace() and reasoning.strip() else reasoning
        return thought + THINK_END + rest.removesuffix(answer), {**plain, "content": answer}
    if not reasoning:
        remarks.add(Remark("have an answer without reasoning, which is trained to close the prompt's <think> at once"))
    return reasoning.strip() + (f"\n{THINK_END}\n\n" if prefill.endswith("\n") else THINK_END), plain
