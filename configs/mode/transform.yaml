# Calibrated transform of a token's keys and values, at a fixed rate with escapes for outliers
name: transform
bits: 3
escape_every: 192  # one correction of a token's worst coefficients for so many channels; 0 for none
joint: true        # false gives keys and values a transform each
max_width: 512     # the most channels in one transform
