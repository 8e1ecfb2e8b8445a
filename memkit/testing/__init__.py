"""A conformance suite for backends. It needs pytest."""

from memkit.testing._suite import BackendSuite

__all__ = ["BackendSuite"]
