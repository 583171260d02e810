"""Decodes text files in whatever encoding a person saved them, and sorts names as a person would."""

import re

_ENCODINGS = ("ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "cp1252")
# A long stretch of ASCII. It is cut from its neighbours between words, and never inside a character of GB18030.
_FILLER = re.compile(rb"(?:\A|(?<![\x80-\xff]\d[\x80-\xff])[\t-?])[\t-~]{30,}(?:\Z|[\t-?])")


def decode(data: bytes, errors: str = "strict") -> str:
    """The text, without a byte order mark. chardet tells the encoding; `errors` is as for `bytes.decode`."""
    import chardet  # most commands read no such file

    # chardet expects prose, and weighs only the start of it. A table's few telling words would be lost among its
    # numbers and repeats, so each of them is shown once.
    sample = b" ".join(dict.fromkeys(_FILLER.split(data)))
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=_ENCODINGS, compat_names=False)
    return data.decode(found["encoding"] or "utf-8", errors).lstrip("\ufeff")


def natural_key(name: str) -> tuple[str, str]:
    """A sort key that puts case2 before case10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name
