"""Plain torch, for a CPU or a GPU. It defines right answers, but its bits depend on the batch."""

from engine.kernels.reference.backend import ReferenceKernels

__all__ = ["ReferenceKernels"]
