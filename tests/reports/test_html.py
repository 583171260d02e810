"""The page, as a real browser reads it under the policy that Jenkins serves it with."""

import re
import shutil
import subprocess
import threading
from functools import partial
from html.parser import HTMLParser
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from tests.support.compilers import wrap_compiler
from tests.support.models import crosskern, doubling_suite, missing, node, save_case, save_onnx

ODD = '<img src=x onerror="alert(1)"><svg>&amp;\x1b'
SHOWN = ODD.replace("\x1b", r"\x1b")


class Jenkins(SimpleHTTPRequestHandler):
    def end_headers(self):
        self.send_header("Content-Security-Policy", "sandbox; default-src 'none'; img-src 'self'; style-src 'self';")
        super().end_headers()


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def in_browser(folder, name):
    """What Chromium makes of the page, and the colours that it paints."""
    if not (chromium := shutil.which("chromium")):
        missing("chromium is missing; run `make setup`")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Jenkins, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--no-proxy-server"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={folder}/browser"]
        flags += ["--window-size=1100,2400", f"--screenshot={folder}/page.png", "--dump-dom"]
        address = f"http://127.0.0.1:{server.server_port}/{name}"
        dom = subprocess.run(
            [chromium, *flags, address], capture_output=True, text=True, check=True, timeout=300
        ).stdout
        server.shutdown()
    with Image.open(folder / "page.png") as picture:
        return Page(dom), {"#{:02x}{:02x}{:02x}".format(*rgb) for _, rgb in picture.convert("RGB").getcolors(1 << 24)}


@pytest.fixture
def broken(tmp_path, monkeypatch):
    """A suite whose only layer is compiled with a wrong constant."""
    x, folder = np.random.default_rng(0).random((8, 16), np.float32), tmp_path / "suites" / ODD
    save_onnx(folder / "model.onnx", [node("Mul", ["x", "k"], [ODD], ODD)], {"x": x}, [ODD], {"k": np.float32(3)})
    save_case(folder / ODD, [x], [3 * x])
    wrap_compiler(tmp_path, monkeypatch, r"s/\b3\.0f/5.0f/; s/0x1\.80*p+1f/5.0f/")
    return folder


def test_one_page_has_it_all_and_names_stay_text(broken, tmp_path):
    doubling_suite(broken.with_name("good"))
    doubling_suite(broken.with_name("unreadable"), "=")
    crosskern("verify", broken.parent, "-tgeneric", "--debug", "--profile", "--html", tmp_path / "r.html", status=1)
    page, colours = in_browser(tmp_path, "r.html")
    for words in ("1 passed, 1 failed, 1 in error", "not valid TOML", "Wrong kernel in", "crosskern debug"):
        assert words in page.text
    assert all(f"{title}: {SHOWN}" in page.text for title in ("Failed", "Layers", "Profile"))
    assert not page.tags & {"img", "script", "style", "link"} and not page.attributes & {"style", "src", "onerror"}
    assert colours >= {"#dff3e0", "#fbd5d5", "#3b6ea5", "#6e001e", "#c62828"}  # cells, bars, the hottest, the culprit


def test_debug_profile_and_merge_write_it_too(broken, tmp_path):
    crosskern("debug", broken, "-tgeneric", "--html", tmp_path / "d.html", status=1)
    crosskern("profile", broken, "-tgeneric", "--metadata", f"k={ODD}", "--html", tmp_path / "p.html")
    crosskern("verify", broken, "-tgeneric", "--json", tmp_path / "r.json", "--html", tmp_path / "v.html", status=1)
    crosskern("merge", tmp_path / "r.json", "--html", tmp_path / "m.html", status=1)
    debug, profile, verify, merge = ((tmp_path / f"{name}.html").read_text() for name in "dpvm")
    assert "Largest error by layer" in debug and f"k = {SHOWN}" in Page(profile).text and merge == verify


def test_odd_outputs_are_drawn(tmp_path):
    """NaN, a scalar, nothing at all, and another shape."""
    save_onnx(tmp_path / "s/model.onnx", [node("Identity", ["x"], ["y"])], {"x": None}, ["y"])
    pairs = [([np.nan, 1, 9], [0, 1, 2]), (np.inf, 1), (1, 2), ([], [1]), ([[1, 2]], [1, 2])]
    for n, (given, expected) in enumerate(pairs):
        save_case(tmp_path / f"{n}/case", [np.float32(given)], [np.float32(expected)])
        shutil.copy(tmp_path / "s/model.onnx", tmp_path / str(n))
    shutil.rmtree(tmp_path / "s")
    crosskern("verify", tmp_path, "-tonnxruntime", "--html", tmp_path / "r.html", status=1)
    markup = (tmp_path / "r.html").read_text()
    assert markup.count("Largest error by position</text>") == 3 and "NaN or ∞" in markup and "its shape is" in markup
    assert not re.search(r'="-?(nan|inf)', markup)
