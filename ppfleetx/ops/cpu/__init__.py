"""The native CPU kernels as differentiable Paddle operations."""
