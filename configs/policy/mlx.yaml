# mlx-lm's cache: every token in policy.bits, as under --quantized-kv-start 0
type: mlx
name: mlx
about: mlx-lm 0.32.2's --kv-bits, as decoding reads it. Kernel arithmetic is not modelled.
bits: 4  # 2, 3, 4, 5, 6 or 8
group_size: 64  # 32, 64 or 128
quantized_kv_start: 0  # the cache stays exact up to this length; mlx-lm's own default is 5000
scale_dtype: bfloat16  # that of the model in MLX: bfloat16, float16 or float32
gpu: null  # a card: says whether the engine runs this there
sink: 0
page_size: 64
recent: 0
seal: token
