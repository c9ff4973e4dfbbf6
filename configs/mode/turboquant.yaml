# TurboQuant: a random rotation, a norm per token and Lloyd-Max levels
name: turboquant
bits: 3
qjl: false  # true spends one bit on the residual's signs, which makes scores unbiased but noisier
