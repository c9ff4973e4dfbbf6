"""From a model's files to its weights on a device."""
