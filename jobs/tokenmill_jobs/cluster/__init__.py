"""Work on a Ray cluster that is reached through its Jobs API."""
