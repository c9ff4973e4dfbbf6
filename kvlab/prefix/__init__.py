"""Stored prefixes: a whole cache of one sequence, packed for disk or main memory."""
