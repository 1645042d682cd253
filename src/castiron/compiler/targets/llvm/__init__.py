"""From the kernel IR to one position-independent image of machine code."""
