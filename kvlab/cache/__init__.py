"""What a batch of sequences holds under a plan, and the count of its bytes."""
