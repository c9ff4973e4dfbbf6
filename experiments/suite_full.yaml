# Any model's card, in the full size: enough short prompts for the verdict `keeps`, and longer prompts and texts
defaults:
  - suite
  - _self_
data:
  windows: 2
calibration:
  window: 1024
suite:
  short_contexts: 120
  long: 4096
  long_contexts: 6
  new_tokens: 512
