"""What engines do to their caches."""
