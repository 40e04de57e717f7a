Global: {global_batch_size: 4, micro_batch_size: 2}  # pairs
Engine:
  max_steps: 10
  eval_freq: 10
  save_load: {output_dir: output/tool_calls/dpo}
Model:
  module: DPOModule
  pretrained: output/tool_calls/sft  # with its adapter merged. It is also the reference
  lora: {rank: 8, alpha: 16, targets: all-linear}
  save_adapter_only: true
  beta: 0.3
  sample_prompts: []
Data:
  Train:
    dataset: &pairs {name: PreferenceDataset, path: data/tool_calls/pairs.jsonl, held_out: 0.17}
  Eval:
    dataset: *pairs
Optimizer:
  name: AdamW
  lr: 5e-5
  grad_clip: {clip_norm: 1.0}
