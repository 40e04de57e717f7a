_base_: grpo.yaml
Global: {global_batch_size: 256}
Engine:
  save_load: {output_dir: output/sort/ppo}
Model:
  module: PPOModule
  group_size: 1
  updates_per_rollout: 2
