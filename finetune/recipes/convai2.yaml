# ConvAI2 as in Humeau et al. 2020.
extends: ubuntu
bi:
  global_batch_size: 512
