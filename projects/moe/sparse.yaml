# The same, with 8 experts in each layer. A token takes two, which together are as wide as the dense MLP.
_base_: dense.yaml

Engine:
  save_load: {output_dir: output/moe/sparse}

Model:
  name: Ernie4.5-MoE
  num_experts: 8
  num_experts_per_tok: 2
  moe_ffn_hidden_size: 128
  router_aux_loss_coef: 0.01
  router_bias_update_rate: 0.001
