"""Hugging Face model folders, with the state that resumes a run."""
