_base_: train.yaml

Model:
  module: GPTEvalModule

Offline_Eval:
  eval_path: output/gpt/held_out.txt
  max_seq_len: 128
  overlapping_eval: 64
