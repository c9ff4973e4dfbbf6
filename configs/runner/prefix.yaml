# Fit a codec for stored prefixes, to prefix.bits=0.3 or another budget, and write it to out/prefix.safetensors
runner: prefix
prefix:
  bits: null
  kl: null
  task_drop: null  # the share of key_value lookups that may be lost
  task_samples: 8  # documents of lookups to score, or under task_drop to choose on; 0 for none
  rivals: true     # also measure lossless compression, one transform across all layers, and these engine types
  presets:
    - policy=llamacpp policy.type_k=q8_0 policy.type_v=q8_0
    - policy=llamacpp policy.type_k=q4_0 policy.type_v=q4_0
    - policy=vllm policy.dtype=fp8
