# Moves an assistant towards the chosen answers of preference pairs.
# Give model.init, data.path (or data.inputs) and run.dir.
train:
  objective: dpo
