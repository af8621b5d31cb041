"""The `gpu` suite: steps, passes and the sampler on CUDA devices, with random weights."""
