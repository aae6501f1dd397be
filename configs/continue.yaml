# Continues pretraining. Give model.init, data.path (or data.inputs) and run.dir.
train:
  steps: 1000
