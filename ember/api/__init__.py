"""The public API: loading a model, running it, generating and scoring."""
