"""Training data from a model's own judgement of answers, by a list of principles."""
