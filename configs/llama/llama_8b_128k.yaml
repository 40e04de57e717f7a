# Extending a pretrained Llama 8B to 131,072 tokens, on a multiple of 64 ranks of 80 GB.
# Each group of 8 shares a sequence, so attention's messages stay inside a node of that size.
# Start it from the shorter run with -o Model.pretrained=output/llama_8b.
_base_: llama_8b.yaml

Global:
  global_batch_size: 32

Engine:
  max_steps: 1000
  eval_freq: 100
  eval_iters: 1
  save_load: {output_dir: output/llama_8b_128k, save_steps: 100}

Model:
  max_position_embeddings: 131072
  rope_theta: 8_000_000
  use_recompute: true

Data:
  Train:
    dataset: &corpus {name: GPTDataset, input_dir: data/corpus, split: [98, 1, 1], max_seq_len: 131072, separate_documents: true}
  Eval:
    dataset: *corpus

Distributed:
  cp_degree: 8

Optimizer:
  lr: {max_lr: 2e-5, min_lr: 2e-6, warmup_rate: 0.05}
