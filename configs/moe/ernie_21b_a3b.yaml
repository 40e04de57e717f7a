# A mixture of experts at the size of ERNIE 4.5 21B-A3B, on a multiple of 16 ranks of 80 GB.
# Each group of 8 shares the 64 experts of a layer, so tokens stay inside a node of that size.
_base_: ../llama/llama_1b.yaml

Global:
  micro_batch_size: 1

Engine:
  save_load: {output_dir: output/ernie_21b_a3b}

Model:
  name: Ernie4.5-MoE
  vocab_size: 103424
  hidden_size: 2560
  ffn_hidden_size: 12288
  num_layers: 28
  num_attention_heads: 20
  num_key_value_heads: 4
  dense_layers: [0]
  num_experts: 64
  num_experts_per_tok: 6
  num_shared_experts: 2
  moe_ffn_hidden_size: 1536
  router_aux_loss_coef: 0.001
  router_bias_update_rate: 1e-4

Distributed:
  ep_degree: 8
  sharding: {sharding_degree: 16, sharding_stage: 1}

Optimizer:
  lr: {max_lr: 3e-4, min_lr: 3e-5}
