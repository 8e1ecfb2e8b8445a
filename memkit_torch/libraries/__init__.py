"""Plugins for the libraries that run on PyTorch. Each is a backend of its own, and none imports its library."""
