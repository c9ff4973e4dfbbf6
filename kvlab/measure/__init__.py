"""The reference, calibration, and page, attention and next-token drift."""
