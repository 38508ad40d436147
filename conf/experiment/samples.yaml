# @package _global_
# Four sampled answers to each prompt, with their log-probabilities: experiment=samples
sampling:
  n: 4
  temperature: 0.8
  top_p: 0.95
  logprobs: 0
