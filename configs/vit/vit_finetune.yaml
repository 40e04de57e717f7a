# Fine-tunes a published ViT on data/images/train and data/images/test, with a folder for each class.
# Set class_num to the number of folders.
Global:
  global_batch_size: 32
  micro_batch_size: 8

Engine:
  run_mode: epoch
  num_train_epochs: 3
  logging_freq: 10
  eval_freq: 1
  save_load: {output_dir: output/vit_finetune, keep_last: 1}

Model:
  module: GeneralClsModule
  pretrained: google/vit-base-patch16-224
  model: {class_num: 10}

Data:
  Train:
    dataset:
      name: ImageFolder
      root: data/images/train
      transform_ops: &transforms
        - ResizeImage: {size: 224}
        - NormalizeImage: {mean: 0.5, std: 0.5}
        - ToCHWImage:
  Eval:
    dataset: {name: ImageFolder, root: data/images/test, transform_ops: *transforms}

Optimizer:
  name: FusedAdamW
  lr: {name: ViTLRScheduler, learning_rate: 1e-4}
  grad_clip: {clip_norm: 1}
