# KVQuant's non-uniform levels, fitted on calibration text
name: nuq
bits: 3
scale: token
fisher: true  # weight the k-means by squared gradients
