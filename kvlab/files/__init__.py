"""Text, YAML and safetensors files, and atomic writes."""
