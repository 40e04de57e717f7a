Global:
  global_batch_size: 256

Engine:
  max_steps: 2000
  logging_freq: 50
  eval_freq: 50
  monitor: {metric: auc, mode: max}
  early_stopping: {patience: 3}
  save_load:
    output_dir: output/recommender
    keep_best: 1

Model:
  module: recommender.py:Recommender
  width: 8

Data:
  Train:
    dataset: {name: "recommender.py:Clicks", size: 20000, seed: 0}
  Eval:
    dataset: {name: "recommender.py:Clicks", size: 2000, seed: 1}
