"""Completions as text, and how they end."""

import random
import shutil

import pytest

import pipeline
from pipeline.tasks.text import Detokenizer, StopStrings
from tests.doubles import Script
from tests.tiny import END, EOS, byte_tokenizer, edit_json, sentencepiece_tokenizer

TOKENIZER = byte_tokenizer(add_bos=False)
DETOKENIZER = Detokenizer(TOKENIZER)


def test_text_equals_a_whole_decode():
    chance, tokens = random.Random(0), TOKENIZER.encode("龘🧪ď ,<think>")
    cuts = [tokens[start:end] for start in range(len(tokens)) for end in range(len(tokens) + 1)]
    noise = [chance.choices(range(len(TOKENIZER)), k=chance.randrange(20)) for _ in range(1000)]
    for ids in cuts + noise:
        assert DETOKENIZER.text(ids) == TOKENIZER.decode(ids)
    assert DETOKENIZER.text(tokens) == "龘🧪ď ,<think>"


def test_a_leading_space_is_not_lost():
    tokenizer = sentencepiece_tokenizer()
    ids = tokenizer.encode("hello world🧪")
    assert tokenizer.decode(ids) == "hello world🧪"
    assert Detokenizer(tokenizer).text(ids) == " hello world🧪"


@pytest.mark.parametrize("seed", range(20))
def test_stops_against_a_search_after_every_token(seed):
    chance = random.Random(seed)
    for _ in range(30):
        strings = tuple("".join(chance.choices("abé", k=chance.randint(1, 4))) for _ in range(2))
        tokens = TOKENIZER.encode("".join(chance.choices("abé", k=12)))
        stops = StopStrings(strings, 0, DETOKENIZER)
        texts = [TOKENIZER.decode(tokens[:n]) for n in range(len(tokens) + 1)]
        count = next((n for n, text in enumerate(texts) if any(s in text for s in strings)), None)
        found = stops.find(tokens)
        assert found == StopStrings(strings[::-1], 0, DETOKENIZER).find(tokens)
        if count is None:
            assert found is None
            continue
        start = min(texts[count].index(s) for s in strings if s in texts[count])
        assert (found.tokens, found.text) == (count, texts[count][:start])
        assert stops.may_end(tokens[:count])


@pytest.mark.parametrize(
    ("settings", "completion", "tokens", "stop"),
    [
        (["stop=END"], "abc", 4, "END"),
        (["stop=[Dx,cEND]"], "ab", 4, "cEND"),
        (["stop=END", "max_tokens=4"], "abc", 4, "END"),
        (["stop=END", "max_tokens=3"], "abcEN", 3, None),
        (["stop=prompt", "max_tokens=5"], "abcENDx<think>", 5, None),
        (["stop=<think>"], "abcENDx", 5, "<think>"),
        (["stop=ab", "min_tokens=1"], "abcENDx<think>", 6, "ab"),
    ],
)
def test_stop_strings(run, jsonl, settings, completion, tokens, stop):
    script = TOKENIZER.convert_tokens_to_ids(["ab", "cE", "N", "Dx", "<think>"])
    settings = [f"sampling.{setting}" for setting in ["logprobs=0", *settings]]
    rows = pipeline.load(run(*settings, data=jsonl(["the prompt"]), engine=Script(script)))
    (row,) = rows.astype(object).where(rows.notna(), None).itertuples()
    assert (row.completion, row.stop_reason) == (completion, stop)
    assert row.finish_reason == ("stop" if stop else "length")
    assert list(row.token_ids) == (script * 2)[:tokens]
    assert row.completion_tokens == len(row.token_logprobs) == row.logprob / -0.5 == tokens


@pytest.mark.parametrize(
    ("generation", "settings", "tokens", "completion"),
    [
        ([EOS, END], [], [5, END], "<think>"),
        (None, [], [5, END, 6, EOS], "<think><end></think>"),
        (None, ["stop_token_ids=[6]"], [5, END, 6], "<think><end>"),
        (END, ["ignore_eos=true", "stop_token_ids=[3]"], [5, END, 6, EOS, 3], None),
    ],
)
def test_stop_ids_come_from_every_file(
    run, jsonl, tiny, tmp_path, generation, settings, tokens, completion
):
    model = shutil.copytree(tiny, tmp_path / "model")
    edit_json(model / "config.json", eos_token_id=None)  # only the tokenizer names EOS
    (model / "generation_config.json").unlink()
    if generation:
        (model / "generation_config.json").write_text(f'{{"eos_token_id": {generation}}}')
    settings, engine = [f"sampling.{s}" for s in settings], Script([5, END, 6, EOS, 3])
    (row,) = pipeline.load(
        run(*settings, model=model, data=jsonl(["x"]), engine=engine)
    ).itertuples()
    assert (list(row.token_ids), row.finish_reason) == (tokens, "stop")
    assert row.completion == (completion or "<think><end></think></s>")
    assert row.stop_reason == TOKENIZER.decode(tokens[-1])
