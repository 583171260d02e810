from benchmarks.pages import fill


def test_a_benchmark_fills_each_of_its_blocks_and_no_other(tmp_path):
    page = tmp_path / "page.md"
    blocks = "<!-- a -->\n{}<!-- end -->\n\n<!-- b -->\n{}<!-- end -->\n\n<!-- c -->\n{}<!-- end -->\n"
    page.write_text(blocks.format("old\n", "kept\n", ""))
    fill(page, {"a": "one\n", "c": "two\n"})
    assert page.read_text() == blocks.format("one\n", "kept\n", "two\n")
