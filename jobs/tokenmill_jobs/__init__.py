"""What a user launches: the command line, Ray jobs and recipes."""
