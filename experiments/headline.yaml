# Three engine types and three published methods. Add runner=tasks to score their answers
variants:
  llama.cpp q8_0: policy=llamacpp policy.type_k=q8_0 policy.type_v=q8_0
  llama.cpp q4_0: policy=llamacpp policy.type_k=q4_0 policy.type_v=q4_0
  vLLM fp8: policy=vllm policy.dtype=fp8
  KIVI 2-bit: policy=kivi
  KVQuant 3-bit: policy=kvquant
  TurboQuant 3-bit: policy=turboquant
