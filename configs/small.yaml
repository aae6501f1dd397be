# About 125M parameters: hours on one GPU.
model:
  size: 12
