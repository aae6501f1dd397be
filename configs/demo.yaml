# What `tokenmill demo` runs. It supplies data.inputs.
extends: tiny
run:
  dir: runs/demo
train:
  workers: 2
  device: cpu  # or it would need two GPUs
