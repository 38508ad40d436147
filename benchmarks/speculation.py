"""Speculation on against off, with equal bits: `python -m benchmarks.speculation`."""

import argparse
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from benchmarks import workloads
from benchmarks.fallback import CLOCKS
from benchmarks.kernels import requests_of
from benchmarks.passages import PASSAGES, with_typos
from engine import Engine, EngineConfig, Output, Request, SamplingParams, Tuning
from engine.execution.runner import Runner
from engine.speculation.choice import choose_speculation
from engine.speculation.costs import MeasuredCosts
from engine.speculation.model import ModelDrafter
from engine.speculation.model_loading import load_draft_model

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
INSTRUCTIONS = {
    "copy": "Repeat the following text exactly, word for word.",
    "edit": "Correct the spelling mistakes in the following text, and change nothing else.",
}


class Case(NamedTuple):
    name: str
    model: str
    speculation: str
    requests: list[Request]
    at_once: int | None = None  # the most rows in a step
    # A machine's speed drifts by more within a long run than a small loss amounts to. So the runs
    # with and without speculation can take turns, each of about this length.
    turn_seconds: float = math.inf


def chats(tokenizer: Any, messages: list[str], **sampling: Any) -> list[Request]:
    """Each answer ends where the model ends it."""
    params = SamplingParams(stop_token_ids=(tokenizer.eos_token_id,), **sampling)
    conversations = [[{"role": "user", "content": message}] for message in messages]
    prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True).input_ids
    return [Request(row, prompt, params, (row,)) for row, prompt in enumerate(prompts)]


def passage_cases(args: argparse.Namespace) -> Iterator[Case]:
    """The default model copies loosely. In an edit it rewords and cuts, but leaves most typos."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    for task, instruction in INSTRUCTIONS.items():
        texts = map(with_typos, PASSAGES) if task == "edit" else PASSAGES
        messages = [f"{instruction}\n\n{text}" for text in texts]
        requests = chats(tokenizer, messages, max_tokens=args.tokens)
        for at_once in (1, len(requests)):
            yield Case(f"{task}, {at_once} at a time", args.model, "auto", requests, at_once)


def model_cases(args: argparse.Namespace) -> Iterator[Case]:
    """GSM8K's first questions, whose answers repeat little of their prompts."""
    test = workloads.read_gsm8k(args.gsm8k, "test")
    tokenizer = AutoTokenizer.from_pretrained(args.target)
    questions = [row["question"] for row in test[: args.questions]]
    for temperature in (0, 0.8):
        requests = chats(tokenizer, questions, max_tokens=args.tokens, temperature=temperature)
        name = f"a draft model at temperature {temperature}, 1 at a time"
        yield Case(name, args.target, args.draft, requests, at_once=1)


def workload_cases(args: argparse.Namespace) -> Iterator[Case]:
    """Those of `make bench`, in the order of their prefixes, as a worker would run them."""
    for name, rows in workloads.from_arguments(args).items():
        requests = requests_of(args.model, rows)
        yield Case(f"{name}, {args.rows} rows", args.model, "auto", requests, turn_seconds=0.25)


PARTS = {"passages": passage_cases, "model": model_cases, "workloads": workload_cases}


class Models:
    """A case's weights and cache, which are loaded once for each side."""

    def __init__(self, case: Case, args: argparse.Namespace, speculation: str) -> None:
        self._speculation = speculation
        tuning = Tuning(speculation=speculation, max_num_seqs=case.at_once)
        config = EngineConfig(case.model, device=args.device, dtype=args.dtype, tuning=tuning)
        self._drafter = None
        if tuning.draft_model:
            self._drafter, config = load_draft_model(config)
        self._runner = Runner(config)

    def new_engine(self, clock: Callable[[], float]) -> Engine:
        """It has cached no prefix, and has learnt nothing of what drafts repay."""
        drafter = ModelDrafter(self._drafter.executor) if self._drafter else None
        speculation = choose_speculation(self._speculation, self._runner, drafter)
        if speculation and not drafter:  # it must not take the other side's turns for its own steps
            speculation = speculation._replace(costs=MeasuredCosts(clock=clock))
        return Engine(self._runner, speculation)


class Run:
    """One pass over a case's requests, with a clock that runs only during its turns."""

    def __init__(self, models: Models, case: Case, clock: Callable[[], float]) -> None:
        self.seconds = 0.0
        self.finished = False
        self.outputs: dict[tuple[Hashable, int], list[Output]] = defaultdict(list)
        self._clock = clock
        self._turn_start = clock()
        self._models = models
        self._case = case
        self._stream = self._generate()

    @property
    def tokens(self) -> int:
        return sum(map(len, self.outputs.values()))

    def take_turn(self) -> None:
        self._turn_start = self._clock()
        for output in self._stream:
            self.outputs[output.request_id, output.sample].append(output)
            if self._clock() - self._turn_start > self._case.turn_seconds:
                break
        else:
            self.finished = True
        self.seconds = self._own_time()

    def _own_time(self) -> float:
        return self.seconds + self._clock() - self._turn_start

    def _generate(self) -> Iterator[Output]:
        engine = self._models.new_engine(self._own_time)
        yield from engine.generate(self._case.requests)
        self.stats = engine.stats


def compare(case: Case, args: argparse.Namespace) -> str:
    """One line of the table. The time includes the prompts."""
    order = [Models(case, args, speculation) for speculation in (case.speculation, "off")]
    runs: dict[Models, list[Run]] = {models: [] for models in order}
    for _ in range(args.rounds):
        for models in order:
            runs[models].append(Run(models, case, CLOCKS[args.clock]))
        latest = [runs[models][-1] for models in order]
        while unfinished := [run for run in latest if not run.finished]:
            min(unfinished, key=lambda run: run.seconds).take_turn()
        order.reverse()
    on, off = runs.values()
    assert all(run.outputs == off[0].outputs for run in off + on), f"{case.name} has other bits"

    gains = [a.seconds / b.seconds for a, b in zip(off, on, strict=True)]
    cells = [
        case.name,
        f"{off[0].tokens:,}",
        *(f"{statistics.median(r.tokens / r.seconds for r in side):.1f}" for side in (off, on)),
        f"{statistics.median(gains):.2f}",
        f"{min(gains):.2f} to {max(gains):.2f}",
        f"{on[0].stats.accepted_tokens:,} of {on[0].stats.drafted_tokens:,}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default=SMALL, help="for the passages and the workloads")
    parser.add_argument("--target", default=LARGE, help="for the part with a draft model")
    parser.add_argument("--draft", default=SMALL)
    parser.add_argument("--gsm8k", type=Path, help="a folder of train*.jsonl and test*.jsonl")
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer to a chat")
    parser.add_argument("--questions", type=int, default=1, help="that the draft model drafts for")
    parser.add_argument("--rows", type=int, default=24, help="of a workload; `make bench` has 128")
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu, on a busy machine")
    args = parser.parse_args()

    print("| Job | Tokens | Off, tokens/s | On, tokens/s | Gain | Its range | Drafts accepted |")
    print("|---" * 7 + "|")
    for part in args.parts:
        for case in PARTS[part](args):
            print(compare(case, args), flush=True)


if __name__ == "__main__":
    main()
