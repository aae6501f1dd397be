# About 30B parameters, of which a token uses 3B. Each group of eight workers holds all experts.
tokenizer:
  vocab_size: 65536
model:
  size: 32
  layers: 48
  experts: 128
  experts_per_token: 8
  rope_theta: 500000
train:
  workers: 64
  expert_parallel: 8
  activation_checkpointing: true
