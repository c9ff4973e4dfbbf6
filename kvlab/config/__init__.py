"""From overrides and config files to jobs and policies. The only importer of Hydra."""
