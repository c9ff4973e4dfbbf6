# A real model's shape with seeded weights, built offline: its times and sizes are real, and its quality means nothing
shape: llama3_8b  # a shipped shape, or the path of a config.json
layers: null      # keep only the first so many
seed: 0
