"""Tables of single-operator cases, in the format of CANN's ops-test-kit."""
