"""The named activations. Pickled models name this module."""

from fusedlinear.network.activations import (
    IDENTITY,
    TABLE,
    Activation,
    ActivationLike,
    Sine,
    recognise,
    resolve,
)

__all__ = ["IDENTITY", "TABLE", "Activation", "ActivationLike", "Sine", "recognise", "resolve"]

Activation.__module__ = Sine.__module__ = __name__
