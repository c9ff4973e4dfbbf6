"""Codecs that quantize in a calibrated basis."""
