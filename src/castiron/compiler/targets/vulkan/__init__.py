"""The Vulkan target, which writes the GPU's kernels as SPIR-V."""
