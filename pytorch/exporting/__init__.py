"""`hipfind.torch.export`: an AOTInductor package that holds hipfind's kernels and its launcher."""
