"""Pickled models of format 1 name this class in an attribute, which is dropped as they load."""

ATTRIBUTE = "_fusedlinear_programs"


class Programs:
    pass
