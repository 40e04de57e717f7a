# The same student, text and schedule, with the teacher's distribution in place of the next token.
_base_: alone.yaml

Engine:
  eval_freq: 25
  save_load: {output_dir: output/distill/student}

Model:
  module: DistillModule
  teacher: {pretrained: output/distill/teacher}
