"""Text, chats, token ids and templates, as token ids."""

from pipeline.prompts.encoder import PromptEncoder
from pipeline.prompts.plan import PromptPlan, plan_prompts, read_template

__all__ = ["PromptEncoder", "PromptPlan", "plan_prompts", "read_template"]
