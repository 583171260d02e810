"""Boards, reached over SSH."""
