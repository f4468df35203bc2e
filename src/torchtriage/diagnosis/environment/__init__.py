"""Judges a machine and its install, for `env`."""
