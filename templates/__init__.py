"""The C++ headers and the project skeleton that generated projects are made of."""
