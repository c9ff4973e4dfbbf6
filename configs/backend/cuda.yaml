# An NVIDIA GPU; backend.device=cuda:1 picks another
device: cuda
dtype: float32
batch_size: 1
threads: null
device_map: null
attention: auto  # plain turns off FlexAttention and the Triton kernels, which serve CUDA
