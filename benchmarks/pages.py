"""The generated parts of the manual."""

import re


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def fill(page, texts):
    """Each text goes between `<!-- its key -->` and `<!-- end -->`."""
    marked = re.compile(r"(<!-- (?!end )(\w+) -->\n)(.*?)(?=<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda found: found[1] + texts.get(found[2], found[3]), page.read_text()))
