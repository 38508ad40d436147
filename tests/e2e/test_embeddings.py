"""`task=embed` and `task=classify` as whole jobs."""

import base64
import json

import numpy as np
import pytest
import torch
import transformers
from openai.types import CreateEmbeddingResponse

import pipeline
from pipeline import LLM, export, plan, report
from pipeline.base.errors import JobError
from tests.support.jobs import no_weights, summary
from tests.support.pooled import (
    LABELS,
    closing_tokenizer,
    hidden_states,
    save_pooled,
    save_sentence_files,
    write_json,
)
from tests.support.stopping import StopsAt
from tests.support.tiny import byte_tokenizer

TEXTS = [f"Text {n} " + "xy" * n for n in range(24)]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    model = save_pooled(folder, "bert")
    rules = {"max_seq_length": 40, "do_lower_case": True}
    save_sentence_files(folder, {"pooling_mode": "mean"}, "Normalize", **rules)
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "Q: "}})
    return folder, model


def column(output, name="embedding"):
    return np.stack(pipeline.load(output)[name])


def test_embeddings_follow_the_models_files_and_export(run, jsonl, embedder, tmp_path):
    folder, model = embedder
    data = jsonl([*TEXTS, ""])
    output = run("task=embed", "pooling.prompt_name=query", model=folder, data=data)
    rows = pipeline.load(output)
    for text, row in zip(TEXTS, rows.itertuples(), strict=False):
        text = f"Q: {text}".lower()
        ids = closing_tokenizer().encode(text, truncation=True, max_length=40)
        mean = hidden_states(model, ids).mean(0)
        np.testing.assert_allclose(row.embedding, mean / mean.norm(), atol=1e-5)
        assert (row.prompt_tokens, row.truncated_tokens) == (len(ids), len(text) + 2 - len(ids))
    assert rows.truncated_tokens.any()

    assert export.main([str(output), str(tmp_path / "all.jsonl")]) == 0
    first, *_, last = map(json.loads, (tmp_path / "all.jsonl").read_text().splitlines())
    assert np.array_equal(np.float32(first["embedding"]), rows.embedding[0])
    assert (last["embedding"], last["error_code"]) == (None, "bad_row")
    assert report.main([str(output)]) == 0
    assert plan.main([f"model={folder}", f"data={data}", "task=embed", "device=cpu"]) == 0


def test_a_resumed_a_sharded_and_a_reused_run_have_the_same_bits(run, stop, jsonl, embedder):
    job = ["task=embed", f"model={embedder[0]}", f"data={jsonl(TEXTS)}", "checkpoint.unit_rows=5"]
    whole = run(*job, dp=2)
    stopped = stop(*job, "engine.max_num_seqs=2", engine=StopsAt(3))
    assert 0 < summary(stopped)["rows_done"] < len(TEXTS)
    resumed = run(*job, output=stopped)
    reused = run(*job, f"reuse=[{whole}]")
    assert column(whole).tobytes() == column(resumed).tobytes() == column(reused).tobytes()
    assert summary(reused)["reused_samples"] == len(TEXTS)
    assert not summary(run(*job, f"reuse=[{whole}]", "pooling.type=cls"))["reused_samples"]


def test_a_cross_encoder_reads_pairs_as_transformers_cuts_them(run, jsonl, tmp_path):
    model = save_pooled(tmp_path / "m", "bert", classifies=True, **LABELS)
    lengths = [(3, 4), (5, 40), (40, 5), (30, 31), (31, 30), (30, 30)]
    pairs = [("qrs"[a % 3] * a, "pt"[b % 2] * b) for a, b in lengths]
    data = jsonl([{"query": first, "passage": second} for first, second in pairs])
    job = ["task=classify", "prompt.pair_column=passage", "max_model_len=24", "max_error_rate=1"]
    rows = pipeline.load(run(*job, "prompt.truncate=right", model=tmp_path / "m", data=data))
    for pair, row in zip(pairs, rows.itertuples(), strict=True):
        inputs = closing_tokenizer()(*pair, truncation=True, max_length=24, return_tensors="pt")
        logits = model(**inputs).logits[0]
        np.testing.assert_allclose(row.scores, logits, atol=1e-4)
        assert row.predicted_label == model.config.id2label[int(logits.argmax())]
    uncut = pipeline.load(run(*job, model=tmp_path / "m", data=data))
    assert list(uncut.error_code[1:]) == ["prompt_too_long"] * 5


def test_a_reward_model_judges_each_sample_as_a_chat(run, jsonl, tmp_path):
    # Each message ends with the padding token, which Transformers passes over.
    tokenizer = byte_tokenizer()
    settings = {"num_labels": 1, "pad_token_id": tokenizer.convert_tokens_to_ids("<end>")}
    model = save_pooled(tmp_path / "m", "llama", True, tokenizer, **settings)
    samples = run("experiment=samples", data=jsonl(["Why?", "How?"]))
    rows = pipeline.load(run("experiment=reward", model=tmp_path / "m", data=samples))
    assert len(rows) == 8
    for row in rows.itertuples():
        chat = [
            {"role": "user", "content": row.prompt},
            {"role": "assistant", "content": row.input_completion},
        ]
        inputs = tokenizer.apply_chat_template(chat, return_tensors="pt")
        np.testing.assert_allclose(row.scores, model(**inputs).logits[0], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["last", "mean"])
def test_a_decoder_embeds_across_ranks(run, jsonl, kind):
    job = ["task=embed", f"pooling.type={kind}", f"data={jsonl(TEXTS)}"]
    alone = column(run(*job))
    assert column(run(*job, pp=2)).tobytes() == alone.tobytes()
    np.testing.assert_allclose(column(run(*job, tp=2)), alone, atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["task=embed", "prompt.max_tokens=2"], "the tokenizer's own take 2"),
        (["task=embed", "sampling.logprobs=1"], "sampling.logprobs needs task=generate"),
        (["task=embed", "pooling.dimensions=0"], "pooling.dimensions must be at least 1"),
        (["task=embed", "pooling.prompt_name=query", "prompt.template=a"], "both give the prompt"),
        (["task=classify", "prompt.pair_column=a", "prompt.continuation_column=b"], "cannot go"),
    ],
)
def test_keys_that_cannot_work_are_refused(run, jsonl, embedder, keys, message):
    with pytest.raises(JobError, match=message):
        run(*keys, model=embedder[0], data=jsonl(TEXTS[:2]), engine=no_weights)


@pytest.mark.slow
def test_minilm_from_python_matches_transformers():
    texts = ["How many people live in Berlin?", "Berlin has 3.5 million inhabitants. " * 9]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with LLM(name, device="cpu") as llm:
        rows = llm.embed(texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).requires_grad_(False)
    means = torch.stack([hidden_states(model, tokenizer.encode(text)).mean(0) for text in texts])
    expected = torch.nn.functional.normalize(means)
    np.testing.assert_allclose(np.stack(rows.embedding), expected, atol=1e-4)

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    with LLM(name, device="cpu") as llm:
        rows = llm.classify([{"a": texts[0], "b": texts[1]}], prompt={"pair_column": "b"})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    logits = model(**tokenizer(*texts, return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(np.stack(rows.scores), logits, atol=1e-4)


def test_a_batch_file_of_embeddings(run, jsonl, embedder, tmp_path):
    job = {"task": "embed", "model": embedder[0]}
    alone = pipeline.load(run(**job, data=jsonl(TEXTS[:3])))
    vectors = np.stack(alone.embedding)
    bodies = [
        {"input": TEXTS[:3]},
        {"input": TEXTS[1], "encoding_format": "base64"},
        {"input": [TEXTS[2]], "dimensions": 8},
        {"input": [[9, 10], [11]]},
        {"input": "a", "dimensions": 999},
        {"input": ["a", ""]},
    ]
    lines = [{"url": "/v1/embeddings", "body": {"model": "any"} | body} for body in bodies]
    lines.append({"url": "/v1/completions", "body": {"prompt": "a"}})
    data = jsonl([line | {"custom_id": str(n)} for n, line in enumerate(lines)], "batch.jsonl")
    output = run("keep_columns=[]", **job, data=data)
    assert export.main([str(output), str(tmp_path / "out.jsonl")]) == 0
    results = [*map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())]
    several, encoded, short, ids = (result["response"]["body"] for result in results[:4])

    response = CreateEmbeddingResponse.model_validate(several)
    assert [item.index for item in response.data] == [0, 1, 2] and len(ids["data"]) == 2
    assert np.array_equal([item.embedding for item in response.data], vectors)
    assert response.usage.prompt_tokens == alone.prompt_tokens.sum()
    assert base64.b64decode(encoded["data"][0]["embedding"]) == vectors[1].tobytes()
    expected = vectors[2, :8] / np.linalg.norm(vectors[2, :8])
    np.testing.assert_allclose(short["data"][0]["embedding"], expected, atol=1e-6)
    for result, words in zip(results[4:], ("dimensions", "body.input", "url"), strict=True):
        assert words in result["error"]["message"]
    assert plan.main([f"model={embedder[0]}", "task=embed", f"data={data}"]) == 0


def test_a_text_that_fills_the_usable_positions_is_planned_and_run(run, jsonl, tmp_path, caplog):
    save_pooled(tmp_path / "mpnet", "mpnet", max_position_embeddings=32)
    keys = [f"model={tmp_path}/mpnet", f"data={jsonl(['x' * 50])}", "task=embed", "device=cpu"]
    keys += ["prompt.truncate=right", "max_model_len=32"]
    assert plan.main(keys) == 0
    assert pipeline.load(run(*keys)).prompt_tokens[0] == 30
    assert "max_model_len is lowered to 30" in caplog.text
