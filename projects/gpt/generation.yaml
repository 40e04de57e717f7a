_base_: train.yaml

Model:
  module: GPTGenerationModule

Generation:
  max_dec_len: 24
  top_k: 50
  top_p: 0.75

Data:
  Test:
    dataset: {name: JsonlDataset, path: output/gpt/prompts.jsonl, max_seq_len: 128}
