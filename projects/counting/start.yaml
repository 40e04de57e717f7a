Global: {global_batch_size: 32}
Engine:
  max_steps: 200
  logging_freq: 100
  save_load: {output_dir: output/counting/start}
Model:
  module: CausalLMModule
  name: SmolVLM
  tokenizer: data/counting
  hidden_size: 64
  num_layers: 2
  num_attention_heads: 4
  max_position_embeddings: 32
  initializer_range: 0.1
  image_size: 32
  patch_size: 8
  scale_factor: 2
  vision_hidden_size: 32
  vision_ffn_hidden_size: 64
  vision_num_layers: 1
  vision_num_attention_heads: 2
Data:
  Train:
    dataset: {name: JsonlDataset, path: data/counting/solved.jsonl, max_seq_len: 32}
Optimizer:
  lr: {name: CosineAnnealingWithWarmupDecay, max_lr: 2e-3, min_lr: 2e-4, warmup_rate: 0.05}
  weight_decay: 0.1
  grad_clip: {clip_norm: 1.0}
