# Calibrated transform of a token's keys and values, entropy-coded per page; a smaller step is more exact
name: transform_entropy
step: 0.004
adaptive: true  # a linear model predicts how much a token will be read, and sets its step
joint: true     # false gives keys and values a transform each
max_width: 512  # the most channels in one transform
