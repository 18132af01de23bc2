"""Authenticated connections between processes, and the format of their messages."""
