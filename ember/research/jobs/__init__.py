"""The research jobs: a file for each, with its result."""
