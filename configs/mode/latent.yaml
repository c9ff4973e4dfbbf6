# Calibrated transform whose codes attention reads without decoding them, at 0.75 to 4 bits
name: latent
bits: 2
span: 256       # positions that share one transform of the query; fewer lose less and read slower
max_width: 512  # the most channels of keys and values that share a row of codes
