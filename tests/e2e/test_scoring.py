"""`task=score`, `task=choose` and few-shot examples."""

import pyarrow.parquet as pq
import pytest
import transformers

import pipeline
from engine import Request
from engine.execution.memory import DEFAULTS
from pipeline.base.errors import JobError
from tests.support.doubles import Script
from tests.support.engines import generate, load
from tests.support.jobs import no_weights, says, summary
from tests.support.stopping import StopsAt
from tests.support.tiny import (
    BOS,
    EOS,
    VOCAB_SIZE,
    byte_tokenizer,
    edit_json,
    largest_error,
    load_reference,
    reference_logits,
    save_tiny,
    sentencepiece_tokenizer,
)

SCORE = ["task=score", "sampling.logprobs=0"]
PAIRS = [*SCORE, "prompt.continuation_column=then"]


def assert_scored(reference, row, whole):
    """The row's tokens are the end of `whole`, and have Transformers' log-probabilities."""
    prompt, tokens = whole[: row.prompt_tokens], row.token_ids.tolist()
    assert tokens and prompt + tokens == whole
    assert largest_error(reference, prompt, tokens, row.token_logprobs.tolist()) < 1e-4
    assert row.logprob == pytest.approx(row.token_logprobs.sum())


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_cached_tokens_are_scored_too(run, tiny, jsonl, kernels):
    texts = ["a shared start of some length, one", "a shared start of some length, and two"]
    reference, tokenizer, found = load_reference(tiny), byte_tokenizer(), set()
    for order, more in [(1, []), (-1, ["engine.max_num_batched_tokens=5"])]:
        rows = [{"prompt": text[:cut], "then": text[cut:]} for text in texts for cut in (30, 3)]
        job = [*PAIRS, "prompt.target_delimiter=", f"engine.kernels={kernels}", *more]
        for row in pipeline.load(run(*job, data=jsonl(rows[::order]))).itertuples():
            assert_scored(reference, row, tokenizer.encode(row.prompt + row.then))
            found.add((row.prompt, row.then, row.logprob))
    assert len(found) == 4 or kernels == "reference"


def test_is_greedy_and_top_logprobs(run, tiny, jsonl):
    made = pipeline.load(run("sampling.logprobs=2", data=jsonl([{"prompt": [BOS]}])))
    rows = [
        {"prompt": [BOS, *made.token_ids[0][:7].tolist(), last]}
        for last in (int(made.token_ids[0][7]), 9)
    ]
    scored = pipeline.load(run("task=score", "sampling.logprobs=2", data=jsonl(rows)))
    assert scored.is_greedy.tolist() == [True, False] and scored.logprob[0] == made.logprob[0]
    assert str(scored.top_logprobs[0]) == str(made.top_logprobs[0])


def test_a_token_that_spans_the_join_is_scored(run, tmp_path, jsonl):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = save_tiny(tmp_path / "model", tokenizer=tokenizer, vocab_size=50257, hidden_size=16)
    pairs = [("They play foot", "ball"), ("The sky is ", "blue"), ("The sky is", " blue")]
    data = jsonl([{"prompt": a, "then": b, "choices": [b, "x"]} for a, b in pairs])
    job = {"model": model, "data": data}
    scored = pipeline.load(run(*PAIRS, "prompt.target_delimiter=", **job))
    assert [tokenizer.decode(ids) for ids in scored.token_ids] == [" football", " blue", " blue"]
    for row in scored.itertuples():
        assert_scored(load_reference(model), row, tokenizer.encode(row.prompt + row.then))
    chosen = pipeline.load(run("task=choose", "prompt.target_delimiter=", **job))
    assert [values[0] for values in chosen.choice_logprobs] == scored.logprob.tolist()


@pytest.mark.parametrize(("without", "first"), [((), BOS), (("bos",), EOS), (("bos", "eos"), None)])
def test_with_no_context_scoring_starts_from_bos_or_else_eos(
    run, tiny, copy, jsonl, without, first
):
    byte_tokenizer(add_bos=False).save_pretrained(copy)
    edit_json(copy / "tokenizer_config.json", **{f"{name}_token": None for name in without})
    texts = ["Rain fell.", "z" * 256, "z" * 257]
    data = jsonl([{"prompt": "", "then": text} for text in texts])
    for job in (PAIRS, [*SCORE, "prompt.column=then"]):
        rows = pipeline.load(run(*job, "max_error_rate=1", model=copy, data=data))
        if first is None:
            assert "no BOS or EOS" in rows.error[0]
            continue
        for row in rows[:2].itertuples():
            assert_scored(
                load_reference(tiny), row, [first, *byte_tokenizer().encode(row.then)[1:]]
            )
        assert rows.error_code[2] == "prompt_too_long"


@pytest.mark.parametrize("chat", [True, False])
def test_choices_follow_the_rendered_prompt(run, tmp_path, jsonl, chat):
    tokenizer = byte_tokenizer() if chat else sentencepiece_tokenizer()
    model, choices = save_tiny(tmp_path / "model", tokenizer=tokenizer), ["world", "a", "007"]
    job = [
        "task=choose",
        "prompt.choices=[world, a,007]",
        f"prompt.chat={'true' if chat else 'auto'}",
    ]
    (row,) = pipeline.load(run(*job, model=model, data=jsonl(["hello"]))).itertuples()
    text, expected = "<s><user>hello<end><bot>" if chat else "hello ", []
    for choice in choices:
        ids = tokenizer.encode(text + choice, add_special_tokens=False)
        prompt, tokens = ids[: row.prompt_tokens], ids[row.prompt_tokens :]
        assert tokenizer.decode(prompt) == text.rstrip()
        logits = reference_logits(load_reference(model), prompt, tokens).log_softmax(-1)
        expected.append(logits[range(len(tokens)), tokens].sum().item())
    assert row.choice_logprobs.tolist() == pytest.approx(expected, abs=1e-4)
    assert row.choice == choices[row.choice_index] == choices[expected.index(max(expected))]
    assert row.choice_token_counts.tolist() == ([5, 1, 3] if chat else [1, 1, 4])


def test_a_chat_is_scored_on_its_last_answer(run, tiny, jsonl):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    rows = pipeline.load(run(*SCORE, data=jsonl([{"messages": chat}, {"messages": chat[:1]}])))
    whole = byte_tokenizer().encode("<user>hi<end><bot>yo")
    assert_scored(load_reference(tiny), next(rows.itertuples()), whole)
    assert (rows.completion[0], rows.error_code[1]) == ("yo", "bad_row")


def test_one_token_choices_cost_one_position_and_examples_are_computed_once(run, jsonl):
    examples = jsonl([{"q": "an example " * 9, "topic": t} for t in "aab"], "examples.jsonl")
    job = ["task=choose", "prompt.choices=[A,B,C,D]", "prompt.target_delimiter="]
    job += ["fewshot.n=2", f"fewshot.data={examples}", "fewshot.match=topic"]
    job += ["prompt.template={% for s in shots %}{{ s.q }}{{ s.topic }}{% endfor %}{{ q }}"]
    data = jsonl([{"q": f"{i}?", "topic": topic} for i, topic in enumerate("aaaaab")])
    output = run(*job, data=data)
    rows = pipeline.load(output)
    assert rows.prompt_tokens[0] == 203 and "1 examples have topic=b" in rows.error[5]
    assert 203 < summary(output)["computed_prompt_tokens"] <= 203 + 4 * 16
    jsonl([{"q": "another", "topic": t} for t in "aab"], "examples.jsonl")
    with pytest.raises(JobError, match="fewshot has other content"):
        run(*job, data=data, output=output, engine=no_weights)


def test_choosing_resumes_and_is_reused_with_the_same_bits(run, stop, jsonl):
    rows = [{"prompt": f"row {i}", "choices": ["short", f"longer one {i}", 3]} for i in range(12)]
    rows += [{"prompt": "p", "choices": bad} for bad in ([], ["a", ""], "no list", '["a", 1.50]')]
    job = ["task=choose", "sampling.logprobs=1", "checkpoint.unit_rows=8", f"data={jsonl(rows)}"]
    first = run(*job)
    table = pq.read_table(first)
    assert table["error_code"].to_pylist()[12:] == ["bad_row"] * 3 + [None]
    assert table["choice_token_counts"][15].as_py() == [2, 5]
    output = stop(*job, "engine.max_num_batched_tokens=7", engine=StopsAt(19))
    assert pq.read_table(run(*job, output=output, dp=2)) == table
    assert summary(output)["resumed_tokens"] > 0
    reused = run(*job, reuse=first)
    assert pq.read_table(reused) == table and summary(reused)["completion_tokens"] == 0


def test_logits_exist_only_in_bounded_slices(tiny, monkeypatch):
    jobs = [Request(i, [5], continuations={0: [*range(i, 200)]}) for i in range(4)]
    expected, heights = generate(load(tiny), jobs), []
    monkeypatch.setitem(DEFAULTS, "cpu", DEFAULTS["cpu"]._replace(logits=8 * VOCAB_SIZE))
    engine = load(tiny)
    logits = engine.executor.sampler._logits
    engine.executor.sampler._logits = lambda hidden: heights.append(len(hidden)) or logits(hidden)
    assert generate(engine, jobs) == expected and max(heights) == 8


@pytest.mark.parametrize("job", [["task=choose", "prompt.choices=[y,n]"], ["sampling.stop=x"]])
def test_an_open_reasoning_block_is_warned_of(run, jsonl, caplog, job):
    run(*job, "prompt.chat_template_kwargs.thinking=true", data=jsonl(["a"]))
    assert "prompt.chat_template_kwargs.thinking=false" in caplog.text


def test_reasoning_markers_stay_in_the_text_and_work_as_stops(run, jsonl, caplog):
    tokens = byte_tokenizer().encode("<think>\n\n</think>7</s>", add_special_tokens=False)

    def completion(*keys):
        return pipeline.load(
            run(*keys, data=jsonl(["a"]), engine=Script(tuple(tokens)))
        ).completion[0]

    assert completion() == "<think>\n\n</think>7"
    assert completion("sampling.stop=</think>") == "<think>\n\n" and "reasoning" not in caplog.text
    assert completion(r"sampling.stop=\n\n") == "<think>" and "inside its reasoning" in caplog.text
    caplog.clear()
    run("sampling.stop=b", "prompt.chat_template_kwargs.thinking=true", engine=says("ab"))
    assert "inside its reasoning" in caplog.text  # which the prompt has opened


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["task=choose"], "prompt.choices_column names the column 'choices'"),
        (["prompt.choices=[a,b]"], "needs task=choose"),
        (["task=score", "sampling.temperature=1"], "needs task=generate"),
        (["fewshot.n=1"], "other rows than the job's own"),
        (["fewshot.n=99", "fewshot.data=DATA"], "only 1 examples"),
        (
            ["fewshot.n=1", "fewshot.data=DATA", "prompt.template={{ prompt }}"],
            "does not use shots",
        ),
    ],
)
def test_a_bad_setting_fails_before_weights_load(run, jsonl, keys, message):
    with pytest.raises(JobError, match=message):
        run(*(key.replace("DATA", str(jsonl(["a"]))) for key in keys), engine=no_weights)
