"""A drop-in for the converter of Blueoil (DLK): `generate_project.run` makes a project; `NNLib` runs its library."""

from crosskern.compat.dlk.nnlib import NNLib

__all__ = ["NNLib"]
