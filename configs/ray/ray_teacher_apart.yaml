# The teacher on 4 GPUs of its own, beside the 8 that the trainer and the rollouts share.
_base_: ray_together.yaml

Engine:
  save_load: {output_dir: output/ray_teacher_apart}

Model:
  rollout: {memory_fraction: 0.5}
  teacher_server: {tensor_parallel_size: 4, memory_fraction: 0.8}

Distributed:
  ray:
    teacher: {apart: true, cpus: 4}
