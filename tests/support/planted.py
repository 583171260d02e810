"""Faults for `fuzz` and `reduce` to find."""

from crosskern.emit import project

_ANCHOR = b"using Last = decltype(tap);"


def plant(monkeypatch, statement):
    """In the kernels of float and integer products, before each run of taps."""
    read = project.read_template
    assert all(_ANCHOR in read(f"kernels/{name}.h") for name in ("dot", "integer_dot"))

    def faulty(path):
        return read(path).replace(_ANCHOR, _ANCHOR + statement.encode()) if path.endswith("dot.h") else read(path)

    monkeypatch.setattr(project, "read_template", faulty)
