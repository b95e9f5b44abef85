"""Evidence about a run. Internal."""
