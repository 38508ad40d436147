"""Drafts the tokens that a grammar forces, such as a JSON schema's keys."""

from engine.grammar import Grammar, GrammarMatcher
from engine.scheduling.sequence import Sequence
from engine.speculation.drafter import Draft, Drafter
from engine.thoughts import ThoughtMatcher


class ForcedDrafter:
    """Corrects the drafts of another drafter."""

    def __init__(self, other: Drafter) -> None:
        self._other = other
        # Its own, since those that mask the logits lie behind the executor.
        self._matchers: dict[Sequence, GrammarMatcher | ThoughtMatcher] = {}

    def draft(self, sequences: list[Sequence], most: list[int]) -> list[Draft]:
        drafts = self._other.draft(sequences, most)
        return list(map(self._corrected, sequences, most, drafts))

    def forget(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)
        self._other.forget(sequence)

    def _corrected(self, sequence: Sequence, most: int, draft: Draft) -> Draft:
        grammar = sequence.request.guide
        if not isinstance(grammar, Grammar):
            return draft
        if sequence not in self._matchers:
            self._matchers[sequence] = grammar()
        completion = sequence.tokens[sequence.prompt_length :]
        forced = self._matchers[sequence].forced(completion)[:most]
        count = len(forced)
        if draft.tokens[:count] != forced:
            return Draft(forced, ["forced"] * count)
        return Draft(draft.tokens, ["forced"] * count + draft.evidence[count:])
