"""The intermediate representation: graphs of tensors whose elements are scalar expressions."""
