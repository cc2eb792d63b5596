"""An example device: the reference ops on CUDA, with CUDA graphs for decode steps."""
