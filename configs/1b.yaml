# About 1B parameters: one node of GPUs.
tokenizer:
  vocab_size: 65536
model:
  size: 28
  layers: 20
