"""Turns a Program into two C files that need nothing else. The C is in templates/."""
