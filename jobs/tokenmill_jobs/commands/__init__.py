"""The verbs of the `tokenmill` command. Each imports what it needs, so that help is instant."""
