"""Linear layers. They run on the kernels of the 1x1 convolutions that they are."""
