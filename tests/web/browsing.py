"""Steps that the tests of the web pages share."""

import re


def sign_in(page, rig):
    page.goto(rig.admin.open_dashboard(0)[0])


def text_at(page, rig, path):
    assert page.goto(rig.tracker.http + path).ok
    return re.sub(" +", " ", page.inner_text("main"))


def figure(page, label):
    """Returns a headline figure, with the note under it."""
    return " ".join(
        page.locator(".figures div", has=page.get_by_text(label, exact=True)).locator("dd").inner_text().split()
    )


def rows(page, table="table"):
    return [" ".join(text.split()) for text in page.locator(f"{table} tbody tr").all_inner_texts()]


def check_narrow(page):
    """Nothing may lie outside a phone's window, a chart's labels included."""
    page.set_viewport_size({"width": 360, "height": 740})
    edges = page.eval_on_selector_all(
        "main, svg text", "all => all.map(one => one.getBoundingClientRect()).flatMap(box => [box.left, box.right])"
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 360 and 0 <= min(edges) <= max(edges) <= 360, (
        page.url
    )
    page.set_viewport_size({"width": 1280, "height": 720})
