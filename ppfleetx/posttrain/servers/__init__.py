"""vLLM and SGLang, for rollouts, teachers and reward models."""
