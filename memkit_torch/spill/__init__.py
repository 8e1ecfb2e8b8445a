"""Moves memory to the host when a card is full, and leaves the arithmetic alone.

PyTorch cannot be asked to wait for memory: a failed allocation is an exception. So each operation passes through a
dispatch mode, which makes room and runs it again (``retry``). Room comes from what autograd has saved (``saved``), and
then from the optimizers' state (``optimizers``), and last from a compiled backward pass (``unused``). A mode slows
every operation, so it is taken away while steps are like those that had room (``alertness``).
"""
