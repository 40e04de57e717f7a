"""Fine-tuning, distillation and reinforcement learning, as modules for the one engine."""
