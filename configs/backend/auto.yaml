# CUDA if there is a device, else MPS, else the CPU
device: auto
dtype: float32
batch_size: 1
threads: null
device_map: null
attention: auto  # plain turns off FlexAttention and the Triton kernels, which serve CUDA
