"""Tiny models that draft for each other."""

import shutil

import torch
import torch.nn.functional as F

from tests.support.engines import edit_weights
from tests.support.tiny import VOCAB_SIZE, edit_json, save_model

VOCABULARY_WEIGHTS = ("model.embed_tokens.weight", "lm_head.weight")


def save_confident(folder, name="llama"):
    """Random weights are sure of no token, and a draft ends where its model is unsure."""
    save_model(folder, name)
    edit_weights(folder, lambda tensors: tensors["lm_head.weight"].mul_(5))
    return folder


def save_relative(target, folder, noise=0.01, padding=0, **settings):
    """A model that often agrees with the target. Its embedding has `padding` more rows."""

    def change(tensors):
        torch.manual_seed(1)
        for tensor in tensors.values():
            tensor += noise * torch.randn_like(tensor)
        for name in VOCABULARY_WEIGHTS:
            tensors[name] = F.pad(tensors[name], (0, 0, 0, padding))

    shutil.copytree(target, folder)
    edit_weights(folder, change)
    edit_json(folder / "config.json", vocab_size=VOCAB_SIZE + padding, **settings)
    return folder
