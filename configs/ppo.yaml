# Raises the reward of an assistant's own replies, with a value head.
# Give model.init, data.inputs (the prompts), train.reward and run.dir.
train:
  objective: ppo
