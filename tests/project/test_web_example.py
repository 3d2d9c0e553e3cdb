"""The page in examples/web, drawn on with the mouse in headless Chromium."""

import functools
import http.server
import threading

import numpy as np
import pytest
from support import ROOT, peer, program, run_python, shared

TURN = np.linspace(0, 2 * np.pi, 20)
# Strokes on the 280-pixel pad. The last is small and in a corner.
DRAWINGS = {
    "0": [np.c_[140 + 60 * np.sin(TURN), 140 - 95 * np.cos(TURN)].tolist()],
    "4": [[(100, 40), (70, 150), (210, 150)], [(180, 40), (170, 250)]],
    "7": [[(20, 20), (80, 20), (42, 110)]],
}


@pytest.fixture
def address(tmp_path):
    options = "--data", shared("data"), "--output", tmp_path, "--limit", 8000, "--epochs", 1
    run_python(ROOT / "examples/web/train.py", *options)
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "web")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.slow
def test_the_page_reads_what_is_drawn(address, tmp_path):
    offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with peer("playwright.sync_api").sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program("chromium"), args=offline)
        page, errors = browser.new_page(viewport={"width": 760, "height": 540}), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(address)
        page.get_by_text("runs in this page").wait_for()
        pad = page.locator("#pad").bounding_box()
        for digit, strokes in DRAWINGS.items():
            page.get_by_role("button", name="Clear").click()
            assert page.inner_text("#answer") == "?"
            for stroke in strokes:
                for number, (x, y) in enumerate(stroke):
                    page.mouse.move(pad["x"] + x, pad["y"] + y)
                    if number == 0:
                        page.mouse.down()
                page.mouse.up()
            page.screenshot(path=tmp_path / f"{digit}.png")
            assert page.inner_text("#answer") == digit
        assert not errors
