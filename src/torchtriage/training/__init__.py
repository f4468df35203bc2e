"""For the user's own training loop: micro-batching, and balancing between unequal ranks."""
