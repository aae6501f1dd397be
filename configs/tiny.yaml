# About 2M parameters: a few minutes on two cores.
tokenizer:
  vocab_size: 4096
model:
  size: 2
train:
  steps: 600
