Global: {global_batch_size: 4}
Engine:
  max_steps: 40
  logging_freq: 5
  save_load: {output_dir: output/tool_calls/sft}
Model:
  module: CausalLMModule
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  tokenizer: data/tool_calls/tokenizer
  lora: {rank: 8, alpha: 16, targets: all-linear}
  save_adapter_only: true
Data:
  Train:
    dataset: {name: JsonlDataset, path: data/tool_calls/chats.jsonl}
Optimizer:
  name: AdamW
  lr: {name: LinearDecayWithWarmup, learning_rate: 1e-3, warmup: 0.1}
  grad_clip: {clip_norm: 1.0}
