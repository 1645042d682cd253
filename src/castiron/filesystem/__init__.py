"""How every part of castiron writes a file: whole, never over an input, and for no more readers than its source."""
