# KVQuant: pre-RoPE per-channel keys, calibrated 3-bit levels, 1% outliers, exact sink (policy.bits, policy.outliers)
name: kvquant
about: >-
  Hooper et al. 2024, arXiv:2401.18079. Departs from it in the outliers: each token keeps a fixed number, the largest in
  magnitude, with packed indices, where the paper keeps all that pass an upper or a lower threshold. Levels are weighted
  by gradients of tokens sampled from the model, not of the text's own. There is no Q-Norm.
bits: 3
outliers: 0.01
sink: 1
page_size: 64
recent: 0
seal: token
rules:
  - kind: K
    codec:
      name: pre_rope
      inner:
        name: channel_range
        coverage: null  # 1 - policy.outliers, as both come from the authors' sparsity_threshold
        inner:
          name: join_heads
          inner:
            name: outliers
            share: ${policy.outliers}
            inner: {name: nuq, bits: "${policy.bits}", scale: none}
  - kind: V
    codec:
      name: join_heads
      inner:
        name: outliers
        share: ${policy.outliers}
        inner: {name: nuq, bits: "${policy.bits}", scale: token}
