"""Exceptions and logs in, diagnoses out."""
