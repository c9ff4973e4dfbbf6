"""Codecs that turn values into bytes themselves."""
