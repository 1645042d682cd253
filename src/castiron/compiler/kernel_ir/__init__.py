"""The kernel IR, its builder and the math functions. It knows neither tensors nor targets."""
