"""What the interpreter and the drivers share."""
