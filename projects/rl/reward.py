def is_sorted(rollout):
    """1 if the model wrote the prompt's digits in order and then stopped, else 0."""
    return rollout.completion == "".join(sorted(rollout.row["prompt"].rstrip("=")))
