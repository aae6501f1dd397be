# Raises the reward of an assistant's own replies, by comparing several to each prompt.
# Give model.init, data.inputs (the prompts) and run.dir. The reward is the prompts' own scorer.
train:
  objective: grpo
  reward: eval
