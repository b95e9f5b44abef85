"""What is kept of a run or a job: models, origins, results, manifests and traces."""
