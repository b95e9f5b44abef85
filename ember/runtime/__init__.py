"""What runs a plan: CPU choice, backends, caches and contexts. Internal."""
