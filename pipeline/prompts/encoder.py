"""From rows to their prompts' token ids: render each row, tokenise them together, then fit each."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from engine import Image, Vision
from pipeline.base.errors import RowError
from pipeline.base.json_text import is_unicode
from pipeline.config.schema import Prompt
from pipeline.prompts import images
from pipeline.prompts.plan import PromptPlan
from pipeline.prompts.renderer import Draft, Renderer
from pipeline.prompts.sandbox import MAX_TEXT, too_much_text
from pipeline.prompts.special_tokens import MARKERS
from pipeline.prompts.tokenising import in_batches
from pipeline.prompts.truncation import Truncator

log = logging.getLogger(__name__)

LONG_TEXT = 1 << 18  # characters; past this, a prompt is first counted piece by piece
COUNTED_TEXT = 1 << 16  # characters in such a piece
CUT_TOKENS = 256  # far more than a cut between two pieces can add


class PromptInput(NamedTuple):
    row: dict[str, Any]
    value: str | list[Any]  # text, a chat or token ids, from `PromptEncoder.value`
    limit: int  # of tokens in the prompt, together with any one ending
    read: Callable[[str], bytes | str]  # gives the file that a path names
    endings: Sequence[str] = ()  # texts to be scored after the prompt


class Encoded(NamedTuple):
    ids: list[int]
    truncated: int  # the number that were cut
    images: tuple[tuple[int, Image], ...]
    # Each ending is tokenised together with the prompt. Its tokens are those from the first at
    # which any ending parts from the prompt's own. With no endings, this is one empty list.
    endings: list[list[int]]


@dataclass
class _Rendered:
    """A prompt that waits for the tokenizer."""

    given: PromptInput
    draft: Draft | None  # None if the row gave token ids
    endings: Sequence[str]
    images: list[Image]
    image_tokens: int  # beyond the one placeholder that each image has until the end
    room: int  # for the other tokens
    special: bool  # whether the tokenizer adds its own tokens, such as BOS
    texts: list[str] = field(default_factory=list)  # to be tokenised
    tokens: list[list[int]] = field(default_factory=list)  # of each of those


class _Fitted(NamedTuple):
    ids: list[int]
    with_endings: list[list[int]]  # the prompt with each ending, or else alone
    uncut_length: int


class PromptEncoder:
    def __init__(
        self,
        settings: Prompt,
        plan: PromptPlan,
        tokenizer: Any,
        vocab_size: int,
        vision: Vision | None = None,
    ) -> None:
        self._placeholders = images.Placeholders(vision, tokenizer) if vision else None
        self._vision = vision
        self._settings = settings
        self._plan = plan
        self._vocab_size = vocab_size
        self._bos = tokenizer.bos_token_id
        self._warn_once = functools.cache(log.warning)
        image_token = self._placeholders.marker if self._placeholders else None
        self._markers = MARKERS[settings.special_tokens](settings, tokenizer, image_token)
        images_first = bool(vision and vision.images_first)
        self._renderer = Renderer(
            settings, plan, tokenizer, image_token, self._markers, images_first
        )
        self._viewer = plan.rules.viewer()
        self._truncator = None
        if settings.truncate != "error":
            self._truncator = Truncator(settings.truncate, tokenizer)
        self.value = self._renderer.value
        self.tools = self._renderer.tools
        (example,) = self._markers.token_ids(["a"], self._adds_special_tokens(chat=False))
        self.adds_bos = example[0] == self._bos

    def encode_batch(self, inputs: Iterable[PromptInput]) -> list[Encoded | RowError]:
        """A row that fails has its error in its place."""
        results: list[Encoded | RowError] = []
        rendered = (_or_error(self._render, given) for given in inputs)
        for batch in in_batches(rendered, _characters):
            self._tokenise([prompt for prompt in batch if isinstance(prompt, _Rendered)])
            for prompt in batch:
                failed = isinstance(prompt, RowError)
                results.append(prompt if failed else _or_error(self._finish, prompt))
        return results

    def encode(self, *arguments: Any) -> Encoded:
        """One row, given as the fields of a PromptInput. Raises its RowError."""
        prompt = self._render(PromptInput(*arguments))
        self._tokenise([prompt])
        return self._finish(prompt)

    def _render(self, given: PromptInput) -> _Rendered:
        endings = given.endings
        if endings and not self._settings.choices:  # the markers in prompt.choices are the job's
            endings = self._markers.from_row(list(endings))
        sources = images.sources_in(given.row.get(self._plan.images)) if self._plan.images else []
        draft = None
        if not _is_ids(given.value):
            draft = self._renderer.draft(given.row, given.value, sources)
            sources = draft.images
        elif self._settings.prefill is not None:
            raise RowError("bad_row", "prompt.prefill cannot follow token ids")
        cropped = []
        if sources:
            assert self._vision
            cropped = images.crop(self._vision, images.decode(sources, given.read, self._viewer))
        image_tokens = sum(image.tokens - 1 for image in cropped)
        room = max(1, given.limit - image_tokens)
        special = draft is not None and self._adds_special_tokens(draft.chat)
        prompt = _Rendered(given, draft, endings, cropped, image_tokens, room, special)
        if draft:
            prompt.texts = self._texts(prompt, draft.render(draft.pieces))
        elif endings:
            self._require_tokenisable("", endings, room)
            prompt.texts = list(endings)
        return prompt

    def _texts(self, prompt: _Rendered, text: str) -> list[str]:
        """The prompt alone, and then with each ending."""
        if self._placeholders and prompt.images:
            text = self._placeholders.spell(text)
        self._require_tokenisable(text, prompt.endings, prompt.room)
        if not prompt.endings:
            return [text]
        # Space at the prompt's end belongs to the word after it, as in lm-evaluation-harness.
        return [text.rstrip(), *(text + ending for ending in prompt.endings)]

    def _require_tokenisable(self, text: str, endings: Sequence[str], room: int) -> None:
        longest_ending = max(endings, key=len, default="")
        if len(text) + len(longest_ending) > MAX_TEXT:
            raise too_much_text()
        uncuttable = longest_ending if self._truncator else text + longest_ending
        if len(uncuttable) > room and len(uncuttable) * max(1, len(endings)) > LONG_TEXT:
            self._refuse_if_far_too_long(uncuttable, room)
        for part in (text, *endings):
            require_unicode(part)

    def _refuse_if_far_too_long(self, text: str, room: int) -> None:
        """Tokenising takes hundreds of bytes a character, so it stops once the answer is known."""
        at_least = 0
        for start in range(0, len(text), COUNTED_TEXT):
            piece = text[start : start + COUNTED_TEXT]
            require_unicode(piece)
            (ids,) = self._markers.token_ids([piece], self._adds_special_tokens(chat=True))
            at_least += len(ids) - CUT_TOKENS
            if at_least > room:
                raise too_long(f"at least {at_least}", room, at_least)

    def _adds_special_tokens(self, chat: bool) -> bool:
        """By default, a chat template has already written them."""
        wanted = self._settings.add_special_tokens
        return not chat if wanted is None else wanted

    def _tokenise(self, prompts: list[_Rendered]) -> None:
        for special in (False, True):
            alike = [prompt for prompt in prompts if prompt.special == special]
            texts = [text for prompt in alike for text in prompt.texts]
            tokens = iter(self._markers.token_ids(texts, special))
            for prompt in alike:
                prompt.tokens = [next(tokens) for _ in prompt.texts]

    def _finish(self, prompt: _Rendered) -> Encoded:
        fitted = self._fit_text(prompt, prompt.draft) if prompt.draft else self._fit_ids(prompt)
        longest = max(fitted.with_endings, key=len)
        self.require_known_tokens(longest)
        if len(longest) + prompt.image_tokens > prompt.given.limit:
            length = fitted.uncut_length + prompt.image_tokens
            raise too_long(str(length), prompt.given.limit, length)
        self._warn_of_double_bos(longest)
        ids = fitted.ids
        endings = [whole[len(ids) :] for whole in fitted.with_endings]
        placed: tuple[tuple[int, Image], ...] = ()
        if self._placeholders:
            ids, placed = self._placeholders.expand(ids, prompt.images)
        return Encoded(ids, fitted.uncut_length - len(longest), placed, endings)

    def _fit_text(self, prompt: _Rendered, draft: Draft) -> _Fitted:
        """Shortens the row's own texts and renders them again, so that no markup is ever cut."""
        alone, *with_endings = prompt.tokens
        uncut_length = length = max(map(len, with_endings or [alone]))
        pieces = draft.pieces
        while self._truncator and length > prompt.room:
            pieces = self._truncator.cut_texts(pieces, length - prompt.room)
            if not any(pieces):
                break
            texts = self._texts(prompt, draft.render(pieces))
            alone, *with_endings = self._markers.token_ids(texts, prompt.special)
            length = max(map(len, with_endings or [alone]))
        if not with_endings:
            return _Fitted(alone, [alone], uncut_length)
        shared = os.path.commonprefix([alone, *with_endings])
        return _Fitted(list(shared), with_endings, uncut_length)

    def _fit_ids(self, prompt: _Rendered) -> _Fitted:
        ids = cast(list[int], prompt.given.value)
        endings = prompt.tokens or [[]]
        longest_ending = max(map(len, endings))
        uncut_length = len(ids) + longest_ending
        if self._truncator:
            ids = self._truncator.cut_ids(ids, max(1, prompt.room - longest_ending))
        return _Fitted(ids, [ids + ending for ending in endings], uncut_length)

    def require_known_tokens(self, ids: list[int]) -> None:
        if not ids:
            raise RowError("bad_row", "the prompt has no tokens")
        if min(ids) < 0 or max(ids) >= self._vocab_size:
            bad = next(token for token in ids if not 0 <= token < self._vocab_size)
            raise RowError("bad_row", f"token id {bad} is outside 0 to {self._vocab_size - 1}")

    def _warn_of_double_bos(self, ids: list[int]) -> None:
        if ids[:2] == [self._bos, self._bos]:
            self._warn_once(
                "A prompt starts with the BOS token twice. For text that is already rendered, set "
                "prompt.chat=false prompt.add_special_tokens=false."
            )


def _or_error(step: Callable[[Any], Any], prompt: Any) -> Any:
    try:
        return step(prompt)
    except RowError as error:
        # Its traceback would keep the row's texts and tokens alive.
        return RowError(error.code, error.message, error.prompt_tokens)


def _characters(prompt: _Rendered | RowError) -> int:
    return 0 if isinstance(prompt, RowError) else sum(map(len, prompt.texts))


def require_unicode(text: str) -> None:
    if not is_unicode(text):
        raise RowError("bad_row", "the prompt has half a surrogate pair")


def too_long(amount: str, limit: int, length: int) -> RowError:
    problem = f"the prompt has {amount} tokens and may have {limit}"
    keys = "max_model_len, prompt.max_tokens and prompt.truncate"
    return RowError("prompt_too_long", f"{problem}; see {keys}", length)


def _is_ids(value: str | list[Any]) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}
