"""Settings that suit a model which answers at once, and fail one that reasons first."""

import logging

from pipeline.config.schema import Config, Sampling
from pipeline.parsing.reasoning import MARKERS
from pipeline.prompts.jinja_source import names_in

log = logging.getLogger(__name__)


def warn_of_reasoning(config: Config, chat_template: str) -> None:
    """For a template that lets the model reason."""
    sampling = config.sampling
    if config.task.name in ("score", "choose"):
        risk = "the scored text stands where its reasoning would"
    elif sampling.has_grammar and not sampling.reasons_first:
        risk = (
            "the schema or regex applies to its reasoning too, unless you set "
            "sampling.grammar_after_reasoning=true"
        )
    elif set(sampling.stop) - {markers.end for markers in MARKERS}:
        risk = "sampling.stop can end it before it answers"
    else:
        return
    switch = min((name for name in names_in(chat_template) if "thinking" in name), default=None)
    advice = f" To turn that off, set prompt.chat_template_kwargs.{switch}=false." if switch else ""
    log.warning("Warning: this chat template lets the model reason first, so %s.%s", risk, advice)


def warn_of_sampling(sampling: Sampling, reasons: bool) -> None:
    """For rows that generate with these settings. `reasons` is what the chat template suggests."""
    from_rows = set(sampling.from_columns)
    has_grammar = sampling.has_grammar or from_rows & {"json_schema", "regex"}
    if sampling.grammar_after_reasoning and not has_grammar:
        log.warning("Warning: sampling.grammar_after_reasoning has no schema or regex to apply.")
    if not reasons:
        return
    if sampling.temperature == 0 and "temperature" not in from_rows:
        log.warning(
            "Warning: this model reasons, and greedy sampling can make it repeat itself. Set "
            "sampling.temperature, or sampling.defaults=model."
        )
    has_room = sampling.max_tokens != Sampling.max_tokens or "max_tokens" in from_rows
    budget = sampling.thinking_budget
    if not has_room and (budget is None or budget >= (sampling.max_tokens or 0)):
        log.warning(
            "Warning: this model reasons, and sampling.max_tokens=%d may end it before it answers. "
            "Raise that, or set sampling.thinking_budget below it.",
            sampling.max_tokens,
        )
