# Even levels with a zero point, one scale per token and head
name: zero_point
bits: 4
clip: 1.0  # the share of a head's range that the levels cover
