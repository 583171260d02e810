"""The places where a network runs. All have the interface of `Runner`."""
