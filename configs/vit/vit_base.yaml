# ViT-B/16 from scratch on ImageNet-1k, as data/imagenet/train and data/imagenet/val with a folder for each class.
Global:
  global_batch_size: 4096
  micro_batch_size: 64

Engine:
  run_mode: epoch
  num_train_epochs: 300
  logging_freq: 10
  eval_freq: 1
  mix_precision: {enable: true, dtype: bfloat16}
  save_load: {output_dir: output/vit_base, keep_last: 2, keep_best: 1}

Model:
  module: GeneralClsModule
  model: {name: ViT_base_patch16_224, class_num: 1000, representation_size: 0, drop_rate: 0.1, drop_path_rate: 0.1}
  loss:
    train: {name: CELoss, epsilon: 0.1}

Data:
  Train:
    dataset:
      name: ImageFolder
      root: data/imagenet/train
      transform_ops:
        - RandCropImage: {size: 224, interpolation: bicubic}
        - RandFlipImage:
        - NormalizeImage: {mean: 0.5, std: 0.5}
        - ToCHWImage:
    loader: {num_workers: 8}
  Eval:
    dataset:
      name: ImageFolder
      root: data/imagenet/val
      transform_ops:
        - ResizeImage: {resize_short: 256, interpolation: bicubic}
        - CenterCropImage: {size: 224}
        - NormalizeImage: {mean: 0.5, std: 0.5}
        - ToCHWImage:
    loader: {num_workers: 8}

Optimizer:
  name: FusedAdamW
  weight_decay: 0.3
  lr: {name: ViTLRScheduler, learning_rate: 3e-3, warmup_steps: 10_000}
  grad_clip: {clip_norm: 1}
