"""Runs a command on virtual cards, and diagnoses what happened."""
