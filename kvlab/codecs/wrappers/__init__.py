"""Codecs that hand pages on to other codecs."""
