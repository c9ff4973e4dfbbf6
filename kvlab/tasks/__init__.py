"""Prompts with right answers."""
