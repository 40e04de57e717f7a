def is_right(rollout):
    return rollout.completion.strip() == rollout.row["response"]
