# A model that has seen too few solved examples to sort.
Global: {global_batch_size: 20}
Engine:
  max_steps: 150
  logging_freq: 50
  save_load: {output_dir: output/sort/start}
Model:
  module: CausalLMModule
  tokenizer: data/sort
  hidden_size: 64
  num_layers: 2
  num_attention_heads: 4
  max_position_embeddings: 16
  hidden_dropout_prob: 0.2
Data:
  Train:
    dataset: {name: JsonlDataset, path: data/sort/solved.jsonl, max_seq_len: 16}
Optimizer:
  lr: {learning_rate: 3e-3}
  weight_decay: 0.1
  grad_clip: {clip_norm: 1.0}
