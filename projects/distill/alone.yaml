# For comparison: the student learns from the text alone.
_base_: teacher.yaml

Engine:
  max_steps: 500
  save_load: {output_dir: output/distill/alone}

Model:
  hidden_size: 48
  num_layers: 2

Optimizer:
  lr: {max_lr: 1e-2}
