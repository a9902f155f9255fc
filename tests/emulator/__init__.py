"""A stand-in for the GPU, so that the real kernels are tested on machines without one."""
