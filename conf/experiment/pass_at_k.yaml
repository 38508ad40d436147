# @package _global_
# Sixteen sampled answers to each GSM8K question, for pass@k: experiment=pass_at_k
defaults:
  - gsm8k
  - _self_
sampling:
  n: 16
  temperature: 0.8
  top_p: 0.95
