"""Builds, optimises and lays out a module's bytecode and constants."""
