# The rollouts on 4 GPUs of their own, beside the 8 that the trainer and the teacher share.
_base_: ray_together.yaml

Engine:
  save_load: {output_dir: output/ray_rollouts_apart}

Model:
  rollout: {replicas: 4, memory_fraction: 0.9}

Distributed:
  ray:
    rollout: {apart: true, cpus: 4}
