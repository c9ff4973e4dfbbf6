# What each engine runs, read in its source at `version`. facts.py defines the keys.
# Beside a layer's features, a plan gives facts its checkpoint's: checkpoint=METHOD, declares_cache and image_prefix.

features:  # by transformers' model_type, those that a cache's shape does not show
  sinks: [deepseek_v4, flint, gpt_oss, granite_swa, granitemoe_swa, hy_v4, mimo_v2_flash]
  sparse: [axk2, deepseek_v32, dots3_note, glm5_next, glm_moe_dsa, hy_v4, mistral_large4]

engines:
  vllm:
    name: vLLM
    version: 0.36.0
    platforms: [cuda]
    baseline: {name: auto, flags: --kv-cache-dtype auto}
    offered:
      - {dtype: fp8}
      - {dtype: fp8_e5m2}
      - {dtype: fp8_per_token_head}
      - {dtype: int8_per_token_head}
      - {dtype: int4_per_token_head}
      - {dtype: nvfp4}
      - {dtype: nvfp4_4over6}
      - {dtype: turboquant_k8v4}
      - {dtype: turboquant_4bit_nc}
      - {dtype: turboquant_k3v4_nc}
      - {dtype: turboquant_3bit_nc}
      - {dtype: fp8_ds_mla}
    holds:  # vllm/model_executor/models/, and `is_deepseek_mla` for the latent
      window: [afmoe, cohere2, cohere2_moe, cwm, exaone4, exaone_moe, gemma2, gemma3_text, gemma3n_text, gemma4_text,
               gpt_oss, granite_swa, granitemoe_swa, laguna, llama4_text, mimo_v2_flash, ministral, ministral3, mistral,
               mixtral, muse_glimmer_text, olmo3, phi3, phimoe, starcoder2, step3p5, vaultgemma]
      latent: [axk1, deepseek_v2, deepseek_v3, glm4_moe_lite, kimi_k2, longcat_flash]
      recurrent: &hybrids [falcon_h1, granitemoehybrid, lfm2, lfm2_moe, nemotron_h, qwen3_5_text, qwen3_5_moe_text,
                           qwen3_next]
      shared: &gemmas [gemma3n_text, gemma4_text]
      weights: [awq, compressed-tensors, fbgemm_fp8, fp8, gptq, modelopt*, mxfp4, mxfp8, quark]
    facts:
      - cards: [sm75]
        when: [checkpoint=mxfp4, checkpoint=mxfp8, checkpoint=modelopt, checkpoint=fbgemm_fp8]
        refuses: these weights need compute capability 8.0
        source: vllm/model_executor/layers/quantization/
      - cards: [sm75]
        when: [model=gemma2, model=gemma3_text, model=glm4]
        refuses: without bfloat16 it falls back to float32 for this model, which doubles the weights and the cache
        source: vllm/config/model.py
      - types: [fp8_e5m2, nvfp4_4over6, turboquant*]
        when: [image_prefix]
        refuses: no backend reads this type while an image's tokens attend to one another
        source: vllm/v1/attention/backends/flashinfer.py
      - types: [nvfp4]
        cards: [sm100]
        when: [image_prefix]
        refuses: the default backend does not read this type while an image's tokens attend to one another
        source: vllm/v1/attention/backends/flashinfer.py
      - cards: [sm70]
        refuses: its wheels need compute capability 7.5
        source: CMakeLists.txt
      - types: [fp8*]
        cards: [sm75]
        refuses: FP8 needs compute capability 8.0
        source: vllm/v1/attention/backends/triton_attn.py
      - types: [fp8_per_token_head]
        cards: [sm80, sm86]
        refuses: FP8 in Triton needs compute capability 8.9
        source: vllm/v1/attention/backends/triton_attn.py
      - types: &static_fp8 [fp8, fp8_e4m3]
        cards: [sm80, sm86]
        when: [sinks, latent]
        refuses: sinks and latent attention need Triton, whose FP8 needs compute capability 8.9
        source: vllm/v1/attention/backends/mla/triton_mla.py
      - types: *static_fp8
        cards: [sm80, sm86]
        unless: &flashinfer_widths [head_dim=64, head_dim=128, head_dim=256, head_dim=512]
        refuses: FP8 needs FlashInfer, and so a head_dim of 64, 128, 256 or 512
        source: vllm/v1/attention/backends/flashinfer.py
      - types: *static_fp8
        cards: [sm8*, sm120]
        when: [head_scales]
        refuses: scales per head need FlashAttention 3 or 4
        source: vllm/v1/attention/backends/flash_attn.py
      - types: [fp8_e5m2]
        when: [checkpoint=fp8, checkpoint=modelopt*, checkpoint=quark, declares_cache]
        refuses: FP8, ModelOpt and Quark checkpoints need e4m3, as do those that declare a cache
        source: vllm/model_executor/layers/attention/attention.py
      # Triton, and FlashInfer on SM100, round the query, and `Attention.forward` asserts that the cache is then e4m3.
      - types: [fp8_e5m2]
        cards: [sm100]
        refuses: &e5m2 the backend rounds queries, which needs e4m3
        source: vllm/model_executor/layers/attention/attention.py
      - types: [fp8_e5m2]
        cards: [sm8*]
        when: [sinks]
        refuses: *e5m2
        source: vllm/model_executor/layers/attention/attention.py
      - types: [fp8_e5m2]
        unless: *flashinfer_widths
        refuses: e5m2 needs FlashInfer, and so a head_dim of 64, 128, 256 or 512
        source: vllm/model_executor/layers/attention/attention.py
      - types: [nvfp4*]
        cards: [sm75]
        refuses: NVFP4 needs compute capability 8.0
        source: vllm/v1/attention/backends/flashinfer.py
      - types: [nvfp4_4over6]
        cards: &fa2 [sm8*, sm90, sm120]
        refuses: only SM100 has the search over two scales
        source: vllm/v1/attention/backends/flashinfer.py
      - types: [nvfp4]
        cards: *fa2
        when: [head_dim=64, sinks]
        refuses: only SM100 reads NVFP4 at head_dim 64 or with sinks
        source: vllm/v1/attention/backends/flashinfer.py
      - types: [turboquant*]
        when: [sliding, sinks]
        refuses: TurboQuant takes no sliding window or sinks
        source: vllm/v1/attention/backends/turboquant_attn.py
      - types: [fp8_ds_mla]
        unless: [sparse]
        refuses: only sparse latent attention has this format; dense takes fp8
        source: vllm/v1/attention/backends/mla/flashmla_sparse.py
      - cards: [sm75, sm8*]
        when: [sparse]
        refuses: sparse attention needs compute capability 9.0
        source: vllm/platforms/cuda.py
      - types: *static_fp8
        cards: [sm90, sm120]
        when: [sparse]
        refuses: for sparse attention it stores fp8_ds_mla instead
        source: vllm/model_executor/layers/attention/mla_attention.py
      - types: [nvfp4]
        cards: *fa2
        exact_query: true
        source: vllm/v1/attention/backends/flashinfer.py
      - types: *static_fp8
        cards: [sm8*, sm120]
        when: *flashinfer_widths
        unless: [sinks]
        exact_query: true
        source: vllm/v1/attention/backends/flashinfer.py
      - types: *static_fp8
        cards: [sm120]
        when: [sinks]
        exact_query: true
        source: vllm/v1/attention/backends/flashinfer.py
      - types: *static_fp8
        cards: [sm90]
        when: [head_dim=512]
        exact_query: true
        source: vllm/v1/attention/backends/flash_attn.py
      - types: *static_fp8
        when: [latent]
        note: on SM90 and SM100 it also rounds the latent query to FP8, which kvlab does not model
        source: vllm/model_executor/layers/attention/mla_attention.py
      - types: [turboquant_k8v4]
        cards: [sm75, sm80, sm86]
        note: it holds keys as e4b15, where kvlab measures e4m3
        source: vllm/v1/attention/ops/triton_turboquant_decode.py

  llamacpp:
    name: llama.cpp
    version: f5e6915c2
    platforms: [cuda, metal, cpu]
    baseline: {name: f16/f16, flags: -ctk f16 -ctv f16 -fa on}
    offered:
      - {type_k: q8_0, type_v: q8_0}
      - {type_k: f8_e4m3, type_v: f8_e4m3}
      - {type_k: q8_0, type_v: q5_1}
      - {type_k: q8_0, type_v: q4_0}
      - {type_k: q5_1, type_v: q5_1}
      - {type_k: q5_0, type_v: q5_0}
      - {type_k: q4_1, type_v: q4_1}
      - {type_k: q4_0, type_v: q4_0}
      - {type_k: iq4_nl, type_v: iq4_nl}
    holds:  # `swa_type` in src/models/
      window: [afmoe, beam, cohere2, cohere2_moe, exaone4, exaone_moe, flint, gemma2, gemma3_text, gemma3n_text,
               gemma4_text, gemma4_unified_text, gpt_oss, granite_swa, granitemoe_swa, kolibri1, laguna, llama4_text,
               mellum, mimo_v2_flash, muse_glimmer_text, muse_spark_text, olmo3, plamo3, smallthinker, spark2_5, step3p5]
      whole: [ministral, ministral3, mistral, mixtral, phi3, phimoe, qwen2, qwen3, starcoder2]
      latent: [deepseek_v2, deepseek_v3, glm4_moe_lite]
      recurrent: [bamba, falcon_h1, granitemoehybrid, lfm2, lfm2_moe, nemotron_h, qwen3_5_text, qwen3_5_moe_text,
                  qwen3_next]
      shared: *gemmas
      weights: [gguf, mxfp4]  # its converter keeps MXFP4 as it is
    facts:
      - types: ["*iq4_nl*"]
        cards: [sm*, metal]
        refuses: iq4_nl has no flash-attention kernel, so attention leaves the GPU
        source: ggml/src/ggml-cuda/fattn.cu
      - types: ["*f8_e4m3*"]
        cards: [metal]
        refuses: Metal has no f8_e4m3 cache
        source: ggml/src/ggml-metal/ggml-metal-device.m
      - cards: [metal]
        when: [mixed]
        refuses: with K and V of different types, attention leaves the GPU
        source: ggml/src/ggml-metal/ggml-metal-device.m
      - cards: [sm*]
        unless: [head_dim=40, head_dim=64, head_dim=72, head_dim=80, head_dim=96, head_dim=112, head_dim=128,
                 head_dim=192/128, head_dim=256, head_dim=512, latent]
        refuses: &no_kernel at a head_dim without a kernel, attention leaves the GPU
        source: ggml/src/ggml-cuda/fattn.cu
      - cards: [metal]
        unless: [head_dim=32, head_dim=40, head_dim=48, head_dim=64, head_dim=72, head_dim=80, head_dim=96,
                 head_dim=112, head_dim=128, head_dim=192, head_dim=192/128, head_dim=256, head_dim=512, latent]
        refuses: *no_kernel
        source: ggml/src/ggml-metal/ggml-metal-device.m
      - types: ["*f8_e4m3*"]
        when: [latent]
        refuses: latent attention has no f8_e4m3 cache
        source: src/llama-context.cpp
      - other_than: [f16/f16, bf16/bf16, f8_e4m3/f8_e4m3, q8_0/q8_0, q4_0/q4_0]
        cards: [sm*]
        slow: a default build converts this pair to f16 at every step; add it to GGML_CUDA_FA_QUANTS
        exact_query: true
        source: ggml/CMakeLists.txt
      - cards: [sm*]
        unless: [head_dim=64, head_dim=128, head_dim=256]
        exact_query: true
        source: ggml/src/ggml-cuda/fattn.cu
      - cards: [metal]
        exact_query: true
        source: ggml/src/ggml-metal/ggml-metal-device.m
      - types: ["*f8_e4m3*"]
        note: older builds, such as b9222, lack f8_e4m3
        source: common/arg.cpp

  sglang:
    name: SGLang
    version: 1.0.1
    platforms: [cuda]
    baseline: {name: auto, flags: --kv-cache-dtype auto}
    offered:
      - {dtype: fp8_e4m3}
      - {dtype: fp8_e5m2}
      - {dtype: mxfp8}
      - {dtype: fp4_mx_block16}
    holds:  # sglang/srt/configs/model_config.py and sglang/srt/arg_groups/model_overrides/
      window: [afmoe, beam, cohere2, cohere2_moe, exaone4, gemma2, gemma3_text, gemma4_text, gemma4_unified_text, gpt_oss,
               granite_swa, granitemoe_swa, laguna, llama4_text, mellum, mimo_v2_flash, muse_glimmer_text, step3p5]
      whole: [exaone_moe, ministral3, mistral, mixtral, phi3, phimoe]
      latent: [deepseek_v2, deepseek_v3, glm4_moe_lite, kimi_k2, longcat_flash, minicpm3, sarvam_mla]
      recurrent: *hybrids
      weights: [awq, compressed-tensors, fp8, gptq, modelopt*, mxfp4, quark]
    facts:
      - cards: [sm75]
        when: [checkpoint=mxfp4, checkpoint=fp8, checkpoint=modelopt*]
        refuses: these weights need compute capability 8.0
        source: sglang/srt/layers/quantization/
      - cards: [sm80, sm86]
        when: [checkpoint=modelopt]
        refuses: ModelOpt's FP8 weights need compute capability 8.9
        source: sglang/srt/layers/quantization/modelopt_quant.py
      - cards: [sm75]
        when: [model=gemma2, model=gemma3_text]
        refuses: without bfloat16 it falls back to float16, in which Gemma is unstable
        source: sglang/srt/model_executor/model_runner_components/load_model_utils.py
      - types: [auto]
        when: [model=muse_spark_text]
        refuses: for this model auto means fp8_e4m3
        source: sglang/srt/arg_groups/overrides.py
      - cards: [sm70]
        refuses: it needs compute capability 7.5
        source: sglang/srt/model_executor/model_runner_components/load_model_utils.py
      - types: [fp8_e4m3]
        cards: [sm75, sm80, sm86]
        when: [sinks, latent]
        refuses: sinks and latent attention need Triton, whose e4m3 needs compute capability 8.9
        source: sglang/srt/arg_groups/model_override_base.py
      - types: [mxfp8]
        unless: [model=inkling*]
        refuses: only Inkling models give the kernel the query scales that it needs
        source: sglang/srt/layers/attention/flashattention_backend.py
      - types: [mxfp8]
        cards: [sm75, sm8*]
        refuses: mxfp8 needs compute capability 9.0
        source: sglang/srt/arg_groups/kv_cache_hook.py
      - types: [fp4_mx_block16]
        slow: it decodes a layer's whole cache to bf16 at every step
        source: sglang/srt/layers/quantization/fp4_kv_cache_quant_method.py
      - types: [fp8_e4m3]
        cards: [sm75, sm8*, sm120]
        exact_query: true
        source: sglang/srt/layers/attention/flashinfer_backend.py
      - types: [mxfp8]
        cards: [sm90, sm120]
        exact_query: true
        source: sglang/srt/mem_cache/kv_cache_dtype.py
      - types: [fp8_e4m3]
        when: [latent]
        note: on SM90 and SM100 it also rounds the latent query to FP8, which kvlab does not model
        source: sglang/srt/layers/attention/flashattention_backend.py

  mlx:
    name: MLX
    version: 0.32.2  # of mlx-lm
    platforms: [metal, cpu]
    baseline: {name: unquantized, flags: ""}
    offered:
      - {bits: 8, quantized_kv_start: 0}
      - {bits: 6, quantized_kv_start: 0}
      - {bits: 5, quantized_kv_start: 0}
      - {bits: 4, quantized_kv_start: 0}
      - {bits: 3, quantized_kv_start: 0}
      - {bits: 2, quantized_kv_start: 0}
    holds:  # `make_cache` in mlx_lm/models/
      window: [afmoe, cohere2, exaone4, exaone_moe, gemma3_text, gemma3n_text, gemma4_text, gemma4_unified_text, gpt_oss,
               laguna, llama4_text, mellum, mimo_v2_flash, ministral, muse_glimmer_text, muse_spark_text, olmo3, plamo3,
               spark2_5, step3p5]
      whole: [gemma2, mistral, mixtral, phi3, phimoe, qwen2, qwen3, starcoder2]
      latent: [deepseek_v3, glm4_moe_lite, kimi_k2, longcat_flash, mistral4]
      recurrent: [lfm2, lfm2_moe, qwen3_5_text, qwen3_5_moe_text, qwen3_next]
      shared: *gemmas
      weights: [awq, gptq, mlx, modelopt_fp4, mxfp4, mxfp8]
    facts:
      - other_than: [unquantized]
        when: [sliding]
        # These keep a plain cache whatever their window.
        unless: [model=gemma2, model=mistral, model=mixtral, model=phi3, model=phimoe, model=qwen2, model=qwen3,
                 model=starcoder2]
        refuses: the rotating cache of a sliding window cannot be quantized
        source: mlx_lm/models/cache.py
      - other_than: [unquantized]
        when: [sinks]
        refuses: quantized attention takes no sinks
        source: mlx_lm/models/base.py
      - other_than: [unquantized]
        note: with --kv-bits, mlx_lm.server answers one request at a time
        source: mlx_lm/server.py

  exllamav3:
    name: ExLlamaV3
    version: 1.6.5
    platforms: [cuda]
    baseline: {name: fp16, flags: ""}
    offered:
      - {k_bits: 8, v_bits: 8}
      - {k_bits: 6, v_bits: 6}
      - {k_bits: 5, v_bits: 5}
      - {k_bits: 4, v_bits: 4}
      - {k_bits: 3, v_bits: 3}
      - {k_bits: 2, v_bits: 2}
    holds:  # exllamav3/modules/sliding_attn.py: a window is an fp16 ring outside the cache
      window: [afmoe, gemma4*, gpt_oss, laguna, mimo_v2*, muse_glimmer*, spark2_5, step3*]
      whole: [cohere2, exaone4, gemma2, gemma3_text, mistral, mixtral, phi3, qwen2, qwen3]
      latent: [deepseek_v3]
      weights: [exl3]
    facts:
      - cards: [sm70]
        refuses: its oldest kernels are for compute capability 7.5
        source: exllamav3/modules/attention_fn/smem.py

  transformers:
    name: transformers
    version: 5.27.1
    platforms: [cuda, metal, cpu]
    baseline: {name: dynamic, flags: cache_implementation="dynamic"}
    offered:
      - {backend: fp8}
      - {backend: hqq, bits: 8}
      - {backend: hqq, bits: 4}
      - {backend: quanto, bits: 4}
      - {backend: hqq, bits: 2}
      - {backend: quanto, bits: 2}
    holds:  # a sliding layer keeps a view of the whole prompt's tensor until the next step
      whole: ["*"]
      latent: [deepseek_v3]
      recurrent: ["*"]
      shared: *gemmas
    facts:
      - other_than: [dynamic]
        when: [sliding, chunked, hybrid, sparse]
        refuses: QuantizedCache takes only models whose layers are all full attention
        source: transformers/cache_utils.py
      - types: [fp8]
        cards: [metal]
        refuses: torch's MPS backend has no FP8
        source: transformers/cache_utils.py
      - other_than: [dynamic]
        slow: it decodes a layer's whole cache at every step
        source: transformers/cache_utils.py
