"""The harness's model `arriero`. Each list of requests is one run, in a folder named by its
content, so the same evaluation resumes."""

import functools
from collections.abc import Sequence
from typing import Any

import pandas as pd
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

from pipeline.api import run_job
from pipeline.base.errors import JobError
from pipeline.config import overrides
from pipeline.model.files import ModelFiles
from pipeline.prompts.chat_template import fixed_clock

# The names that the harness's other back ends use.
ALIASES = {
    "pretrained": "model",
    "peft": "adapter",
    "max_length": "max_model_len",
    "add_bos_token": "prompt.add_special_tokens",
    "seed": "sampling.seed",
    "output": "output_root",
}
SAMPLING = ("max_tokens", "stop", "temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# These would give the harness other rows than it asked for.
REFUSED = {"data", "limit", "where", "skip_rows", "task", "experiment", "sampling.n"}


@register_model("arriero")
class ArrieroLM(LM):
    def __init__(
        self,
        batch_size: Any = None,  # the harness passes these two to all, and a run has no batches
        max_batch_size: Any = None,
        device: str | None = None,
        think_end_token: str | None = None,
        enable_thinking: bool | None = None,
        **keys: Any,
    ) -> None:
        super().__init__()
        self._keys = {"output_root": "outputs/lm_eval"} | _device_keys(device)
        self._keys |= {ALIASES.get(key, key): value for key, value in keys.items()}
        refused = ", ".join(sorted(REFUSED & self._keys.keys()))
        if refused:
            raise JobError(f"The harness chooses the requests, so remove {refused}.")
        self._config = overrides.from_python(self._keys)
        self._think_end_token = think_end_token
        self._chat_options = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._rendered_chats = False

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        rows = [dict(zip(("prompt", "continuation"), each.args, strict=True)) for each in requests]
        prompt = {"continuation_column": "continuation", "target_delimiter": "", "truncate": "left"}
        found = self._run(rows, "score", prompt)
        return [(row["logprob"], row["is_greedy"]) for row in found]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        texts = [each.args[0] for each in requests]
        rows = [{"prompt": text} for text in texts if text]
        found = iter(self._run(rows, "score", {"rolling": True}))
        return [next(found)["logprob"] if text else 0.0 for text in texts]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        rows = [{"prompt": each.args[0]} | self._sampling(each.args[1]) for each in requests]
        found = self._run(rows, "generate", {"truncate": "left"})
        texts = [row["completion"] for row in found]
        if self._think_end_token:
            return [text.split(self._think_end_token)[-1].lstrip() for text in texts]
        return texts

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        self._rendered_chats = True
        source = self._tokenizer.get_chat_template()
        return self._tokenizer.apply_chat_template(
            chat_history,
            # With today's date in its prompts, an evaluation would not resume tomorrow.
            chat_template=fixed_clock(self._config.prompt.date, source) + source,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._chat_options,
        )

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """For the harness's record of the evaluation."""
        if isinstance(chat_template, str):
            raise JobError("Only the model's default chat template can be applied.")
        return self._tokenizer.get_chat_template() if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        return (self._config.tokenizer or self._config.model).replace("/", "__")

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return ModelFiles(self._config, {}).tokenizer

    def _sampling(self, gen_kwargs: dict[str, Any]) -> dict[str, Any]:
        """A request's settings, as a row's cells. The job's `sampling.*` keys fill the gaps."""
        defaults = self._config.sampling
        given = dict(normalize_gen_kwargs(gen_kwargs, defaults.max_tokens or 256))
        del given["do_sample"]  # the temperature now says it
        if given.get("num_beams") == 1:  # which is no beam search
            del given["num_beams"]
        given["max_tokens"] = given.pop("max_gen_toks")
        given["stop"] = [stop for stop in (*given.pop("until"), *defaults.stop) if stop]
        unknown = ", ".join(sorted(given.keys() - set(SAMPLING)))
        if unknown:
            raise JobError(f"A task asks for {unknown}. Generation takes {', '.join(SAMPLING)}.")
        return {name: given.get(name, getattr(defaults, name)) for name in SAMPLING}

    def _run(self, rows: list[dict[str, Any]], task: str, prompt: dict[str, Any]) -> list[Any]:
        if not rows:
            return []
        keys = {f"prompt.{name}": value for name, value in prompt.items()}
        keys |= {"prompt.column": "prompt", "prompt.chat": False, "keep_columns": []}
        if self._rendered_chats and "rolling" not in prompt:  # the template has written any BOS
            keys["prompt.add_special_tokens"] = False
        if task == "generate":
            keys |= {"sampling.from_columns": SAMPLING, **self._keys}
        else:
            keys |= {key: self._keys[key] for key in self._keys if not key.startswith("sampling.")}
        run = run_job(data=pd.DataFrame(rows), task=task, **keys)
        wanted = ["logprob", "is_greedy"] if task == "score" else ["completion"]
        found = run.load(["error", *wanted])
        errors = found.error.dropna()
        if len(errors):
            raise JobError(
                f"{len(errors):,} of {len(rows):,} requests failed, and the harness has no way to "
                f"count them. The first did since {errors.iloc[0]}. See the run in {run.path}."
            )
        return found.to_dict("records")


def _device_keys(device: str | None) -> dict[str, Any]:
    """The harness says cuda:0 when the user has said nothing."""
    if device in (None, "cuda:0"):
        return {}
    kind, _, index = str(device).partition(":")
    return {"device": kind, "gpu_ids": [index]} if index else {"device": kind}
