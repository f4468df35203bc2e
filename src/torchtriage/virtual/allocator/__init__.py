"""PyTorch's CUDA caching allocator, and the driver under it. None of this imports torch."""
