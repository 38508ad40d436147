"""Formats of weights, and adapters against PEFT."""

import json
import os

import peft
import pytest
import torch
from safetensors.torch import load_file

import pipeline
from engine import Adapter, Checkpoint, EngineError
from pipeline.errors import JobError
from tests.test_engine import assert_matches_transformers, edit_weights, generate, load, requests
from tests.test_job import no_weights
from tests.tiny import edit_json, load_reference, save_model


def to_bin(folder, shards):
    tensors, places = load_file(folder / "model.safetensors"), {}
    for shard in range(shards):
        name = f"pytorch_model{f'-{shard}' * (shards > 1)}.bin"
        own = dict(list(tensors.items())[shard::shards])
        torch.save(own, folder / name)
        places |= dict.fromkeys(own, name)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "model.safetensors").unlink()
    return folder


def test_sharded_safetensors(tiny, tmp_path):
    load_reference(tiny).save_pretrained(tmp_path, max_shard_size="100KB")
    files = Checkpoint(str(tmp_path)).weight_files()
    assert len(files) > 2
    assert generate(load(tmp_path), requests([9])) == generate(load(tiny), requests([9]))
    files[1].unlink()
    with pytest.raises(EngineError, match=files[1].name):
        load(tmp_path)


@pytest.mark.parametrize("shards", [1, 3])
def test_bin(tiny, copy, shards):
    jobs = requests([9])
    assert generate(load(to_bin(copy, shards)), jobs) == generate(load(tiny), jobs)


class Program:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_bin_that_would_run_code_or_is_damaged(copy):
    path = to_bin(copy, 1) / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(EngineError, match="damaged"):
        load(copy)
    torch.save({"a": Program(copy / "ran")}, path)
    with pytest.raises(EngineError, match="more than tensors"):
        load(copy)
    assert not (copy / "ran").exists()


def test_tensors_of_another_shape_or_kind_are_named(copy):
    edit_weights(copy, lambda t: t.update({"lm_head.weight": t["lm_head.weight"].char()}))
    with pytest.raises(EngineError, match="lm_head.weight .* quantised"):
        load(copy)
    edit_json(copy / "config.json", intermediate_size=99)
    with pytest.raises(EngineError, match=r"gate_proj.weight .* \(100, 64\)"):
        load(copy)


def save_adapter(model, folder, **settings):
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    adapted = peft.get_peft_model(load_reference(model), peft.LoraConfig(**settings))
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2", {"target_modules": ["q_proj", "down_proj", "lm_head"], "use_rslora": True}),
        ("llama", {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"^model.layers.1.*": 20}}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("phi3", {"layers_to_transform": [1], "target_modules": ["qkv_proj", "gate_up_proj"]}),
    ],
)
def test_a_merged_adapter_matches_peft(tmp_path, name, settings):
    model, adapter = save_model(tmp_path / "model", name), tmp_path / "adapter"
    reference = save_adapter(model, adapter, **settings)
    assert_matches_transformers(model, reference=reference, adapter=str(adapter))


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"of_a_later_release": 1},
    ],
    ids=str,
)
def test_an_adapter_feature_that_we_lack_is_named(tmp_path, setting):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | setting))
    with pytest.raises(EngineError, match=f"has {next(iter(setting))}="):
        Adapter(str(tmp_path))


def test_adapter_tensors_that_cannot_be_merged_are_named(tiny, tmp_path):
    save_adapter(tiny, tmp_path / "a", target_modules=["embed_tokens"])
    with pytest.raises(EngineError, match="embed_tokens.lora_embedding_A"):
        load(tiny, more={"adapter": str(tmp_path / "a")})
    save_adapter(save_model(tmp_path / "wider", "llama", hidden_size=32), tmp_path / "b")
    with pytest.raises(EngineError, match="for another model"):
        load(tiny, more={"adapter": str(tmp_path / "b")})


def test_an_adapter_is_part_of_a_jobs_identity(run, tiny, tmp_path):
    save_adapter(tiny, adapter := tmp_path / "adapter")
    output, plain = run(adapter=adapter), pipeline.load(run())
    adapted = pipeline.load(output)
    assert (adapted.logprob != plain.logprob).all()
    assert not set(adapted.request_hash) & set(plain.request_hash)
    edit_json(adapter / "adapter_config.json", lora_alpha=1)
    with pytest.raises(JobError, match="adapter has other content"):
        run(adapter=adapter, output=output, engine=no_weights)
