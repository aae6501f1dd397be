# About 7B parameters, with weights, gradients and optimizer state all split over the workers.
tokenizer:
  vocab_size: 65536
model:
  size: 64
  layers: 32
  rope_theta: 500000
train:
  zero_stage: 3
  activation_checkpointing: true
