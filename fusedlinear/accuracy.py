"""The accuracy promise as a rule that can be checked."""

from fusedlinear.network.accuracy import magnitude, violation

__all__ = ["magnitude", "violation"]
