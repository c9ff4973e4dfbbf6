# The speed targets for a GPU, on Llama-3.1-8B's shape in bfloat16: passes, a search and decoding. It needs an 80 GB card
defaults:
  - override /runner: bench
  - override /model: random
  - override /backend: cuda
backend:
  dtype: auto
policy:
  sink: 4
  recent: 128
bench:
  context: ${data.window}
  presets: []
variants:
  4096 tokens: data.window=4096 data.windows=4 bench.parts=[stages,search]
  32768 tokens: data.window=32768 bench.parts=[stages,decoding]
