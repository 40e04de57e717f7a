# Fine-tunes a published chat model on conversations. Model.pretrained may name any Llama, Qwen2 or Qwen3.
Global:
  global_batch_size: 8

Engine:
  run_mode: epoch
  num_train_epochs: 1
  logging_freq: 1
  eval_freq: 1
  save_load: {output_dir: output/llama_finetune, keep_last: 1}

Model:
  module: CausalLMModule
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct

Data:
  Train:
    dataset: {name: JsonlDataset, path: data/chats/train.jsonl, max_seq_len: 1024, packing: true}
  Eval:
    dataset: {name: JsonlDataset, path: data/chats/eval.jsonl, max_seq_len: 1024, packing: true}

Optimizer:
  name: FusedAdamW
  lr: {name: LinearDecayWithWarmup, learning_rate: 2e-4, warmup: 0.1}
  grad_clip: {clip_norm: 1}
