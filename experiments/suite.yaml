# Any model's card, in the quick size: engines' types, published methods, eviction, and kvlab's own policies
defaults:
  - override /runner: suite
backend:
  dtype: auto
data:
  windows: 1
calibration:
  window: 512
  windows: 4
variants:
  llama.cpp q8_0: policy=llamacpp policy.type_k=q8_0 policy.type_v=q8_0
  vLLM fp8: policy=vllm policy.dtype=fp8
  llama.cpp q4_0: policy=llamacpp policy.type_k=q4_0 policy.type_v=q4_0
  KIVI 2-bit: policy=kivi
  TurboQuant 3-bit: policy=turboquant
  KVQuant 3-bit: policy=kvquant
  latent 2-bit: mode=latent mode.bits=2 policy.sink=4 policy.recent=64
  searched 2-bit: policy=none suite.search_bits=2
  KVzip 25%: policy=none evict=kvzip evict.keep=0.25
