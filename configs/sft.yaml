# Teaches a model to answer as the assistant in some chats.
# Give model.init, data.path (or data.inputs) and run.dir.
train:
  objective: sft
