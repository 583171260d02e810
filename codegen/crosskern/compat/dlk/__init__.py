"""A drop-in for the converter of Blueoil (DLK)."""
