"""Backends for what lies beneath or beside the frameworks."""
