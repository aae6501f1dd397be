"""What a run or a replica will need, before it exists. Nothing here imports torch."""
