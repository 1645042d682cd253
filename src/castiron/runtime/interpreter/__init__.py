"""Runs bytecode. It knows devices only by their interface."""
