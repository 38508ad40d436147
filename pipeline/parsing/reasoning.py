"""How models mark their reasoning, and where it ends in a completion."""

from collections.abc import Collection
from typing import NamedTuple


class Markers(NamedTuple):
    start: str
    end: str
    # From the end to the answer. A model that has one never starts with its answer.
    bridge: str = ""

    def is_open_in(self, text: str) -> bool:
        return text.rfind(self.start) > text.rfind(self.end)


THINK = Markers("<think>", "</think>")
GEMMA = Markers("<|channel>thought", "<channel|>")
MISTRAL = Markers("[THINK]", "[/THINK]")
HARMONY = Markers(  # gpt-oss
    "<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant<|channel|>final<|message|>"
)
MARKERS = (THINK, GEMMA, MISTRAL, HARMONY)
TELLING_TOKENS = {"<channel|>": GEMMA, "[/THINK]": MISTRAL, "<|channel|>": HARMONY}


def markers_of(added_tokens: Collection[str]) -> Markers:
    return next((own for token, own in TELLING_TOKENS.items() if token in added_tokens), THINK)


def left_open(text: str) -> Markers | None:
    """The markers of reasoning that has begun in this text, and has not ended."""
    return next((markers for markers in MARKERS if markers.is_open_in(text)), None)


def will_reason(chat_template: str, prompt: str) -> bool:
    """Whether the model is expected to reason, after a prompt that this template made."""
    if left_open(prompt) or "<|channel|>analysis" in chat_template or MISTRAL.start in prompt:
        return True
    if GEMMA.start in chat_template:
        return "<|think|>" in prompt
    return "enable_thinking" in chat_template and THINK.end not in prompt


def split_reasoning(text: str, opened: Markers | None) -> tuple[str | None, str | None]:
    """The reasoning and the rest. `opened` says that the prompt has begun the reasoning.

    A marker later in the text is only text: an answer may well speak of `<think>`.
    """
    head = text.lstrip()
    markers = next((m for m in MARKERS if head.startswith(m.start)), opened)
    if markers is None:
        return None, text
    reasoning, ended, rest = head.removeprefix(markers.start).partition(markers.end)
    return reasoning.strip(), rest.strip() if ended else None
