"""A job's hash, its execution, resuming, and launchers."""
