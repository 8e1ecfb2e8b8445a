"""Plugins for the libraries that run on TensorFlow. Each is a backend of its own, and none imports its library."""
