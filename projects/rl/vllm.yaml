# GRPO with rollouts from a vLLM that the job starts.
_base_: grpo.yaml
Engine:
  save_load: {output_dir: output/sort/vllm}
Model:
  pretrained: output/sort/wide
  rollout: {engine: vllm, memory_fraction: 0.3}
