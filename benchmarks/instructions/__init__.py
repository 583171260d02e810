"""Counts the AArch64 instructions of one inference under qemu, for crosskern and for its peers."""
