"""What kernels compute: tensors as functions from an index to a value, which fuse by calling each other."""
