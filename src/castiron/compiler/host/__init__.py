"""What the virtual machine does around the kernels, before it becomes bytecode."""
