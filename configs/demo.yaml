# What `tokenmill demo` runs. It supplies data.inputs.
extends: tiny
train:
  workers: 2
  device: cpu  # or it would need two GPUs
