# A small ViT from scratch, in minutes on a CPU. projects/vit prepares the images.
Global:
  global_batch_size: 128

Engine:
  run_mode: epoch
  num_train_epochs: 4
  logging_freq: 100
  eval_freq: 1
  save_load: {output_dir: output/vit_fashion_mnist, keep_last: 1}

Model:
  module: GeneralClsModule
  model: {class_num: 10, img_size: 28, in_chans: 1, patch_size: 7, embed_dim: 64, depth: 3, num_heads: 4, mlp_ratio: 2}

Data:
  Train:
    dataset:
      name: ImageFolder
      root: data/fashion-mnist/train
      transform_ops: &transforms
        - DecodeImage: {grayscale: true}
        - NormalizeImage: {mean: 0.286, std: 0.353}
        - ToCHWImage:
  Eval:
    dataset: &test {name: ImageFolder, root: data/fashion-mnist/test, transform_ops: *transforms}
  Test:
    dataset: *test

Optimizer:
  name: FusedAdamW
  weight_decay: 0.05
  beta2: 0.99
  lr: {name: ViTLRScheduler, learning_rate: 3e-3, warmup_steps: 100}
  grad_clip: {clip_norm: 1}
