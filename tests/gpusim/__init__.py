"""Simulated NVIDIA cards on which the frameworks' real CUDA builds run. See README.md in this folder."""

from gpusim._build import library, unavailable
from gpusim._cards import cards

__all__ = ["cards", "library", "unavailable"]
