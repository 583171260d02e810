"""Provides the interfaces of other tools, as thin layers over crosskern."""
