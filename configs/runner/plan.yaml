# How many sequences fit on a card under each engine's options, with launch lines and a recommendation
runner: plan
plan:
  gpu: h100          # a card, such as a100, l4 or rtx4090; or apple, or cpu
  gpus: 1            # cards that serve one copy of the model
  context: null      # tokens in a sequence; by default 8192, or the model's context if that is shorter
  memory_gb: null    # of each card, in 10^9 bytes; by default the card's own, and 16 for apple and cpu
  utilization: null  # the share that an engine may take; by default 1 for vLLM, else 0.92; 0.66 for apple, 0.75 for cpu
  sequences: null    # how many you need; the launch lines are sized for no more
  engines: null      # such as [vllm,llamacpp,FILE.py:Class], in order of preference; by default all
  options: null      # such as [fp8,q8_0]; by default all
  gguf: null         # the model's GGUF file, for llama.cpp's rows
  results: []        # result folders in which to look up this model's KL and task drop
  measure: []        # kl, tasks or both: load the model, and measure each quantized option that fits
  task_samples: null # prompts of lookups, for plan.measure=tasks; by default drawn until task_drop is settled
  kl: null           # the most that the recommended option may lose; by default 0.001
  task_drop: null    # the same for tasks; by default 0.02. Set only one, and the other may go unmeasured
