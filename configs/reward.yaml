# Trains a reward model on preference pairs, for the `ppo` and `grpo` configs.
# Give model.init, data.path (or data.inputs) and run.dir.
train:
  objective: reward
