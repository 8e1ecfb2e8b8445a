"""Pretend NVIDIA cards, on which the frameworks' real CUDA builds and allocators run. Kernels compute nothing."""
