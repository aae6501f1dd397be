"""A local page that follows run folders."""
