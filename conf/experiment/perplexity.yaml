# @package _global_
# Scores whole texts; perplexity is exp(-sum(logprob) / sum(completion_tokens)): experiment=perplexity
defaults:
  - override /task: score
data: EleutherAI/lambada_openai
subset: en
split: test
prompt:
  column: text
  truncate: right
