"""Simulated NVIDIA cards on which the frameworks' real CUDA builds run. See README.md in this folder."""

from gpusim._cards import cards
from memkit.simulator.build import library, unavailable

__all__ = ["cards", "library", "unavailable"]
