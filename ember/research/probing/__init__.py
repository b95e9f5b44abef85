"""What a probe is fitted on: labels, groups and folds."""
