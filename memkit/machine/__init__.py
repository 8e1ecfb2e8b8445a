"""What the machine says about its memory. Nothing here opens a CUDA context."""
