"""The CUDA back end: our kernels in `source/`, compiled by NVRTC and launched through CuPy."""
