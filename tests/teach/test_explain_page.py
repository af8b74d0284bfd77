"""The pages, in Chromium."""

import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from convpool.models import lenet_relu
from convpool.teach.explanation import explain

MARKUP = "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    found = [*filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))]
    if not found:
        pytest.skip("there is no chromium or google-chrome on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found[0])


@pytest.fixture
def show(browser, tmp_path):
    """Open HTML from a file. It may ask for nothing else, and may raise no error."""
    page, file, trouble = browser.new_page(), tmp_path / "page.html", []
    page.on("request", lambda asked: asked.url == file.as_uri() or trouble.append(asked.url))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))

    def show(html, width=1280, ready=".cell, .map"):
        file.write_text(html, encoding="utf-8")
        page.set_viewport_size({"width": width, "height": 720})
        page.goto(file.as_uri())
        page.wait_for_selector(ready)
        return page

    yield show
    page.close()
    assert not trouble


@pytest.fixture(scope="module")
def example():
    return explain()


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    model, image = lenet_relu(3).eval(), torch.rand(1, 1, 28, 28)
    return explain(model, image, classes=[MARKUP, "円", "c"]).html, model, image


def press(page, *names):
    for name in names:
        page.get_by_role("button", name=name, exact=True).click()


def grid(page, name, cells=".cell"):
    return page.locator(f'[data-name="{name}"] {cells}')


def test_pointing_lights_the_window_on_every_channel(show, example):
    page = show(example.html)
    grid(page, "y[1]").nth(2).hover()
    expect(page.locator("#conclusion")).to_have_text("y[1, 0, 2] = −3 + (−4) + (−1) + 0 = −8")
    for c in range(3):
        expect(grid(page, f"x[{c}]", ".lit")).to_have_count(9)
        expect(grid(page, f"x[{c}]", ".lit.padding")).to_have_count(5)
        expect(grid(page, f"w[1, {c}]", ".lit")).to_have_count(9)
        expect(grid(page, f"w[0, {c}]", ".lit")).to_have_count(0)
    expect(page.locator(".sum").first).to_have_text(
        "0×1 + 0×1 + 0×(−1) + 0×(−1) + 2×(−1) + 0×1 + 2×0 + 1×(−1) + 0×1 = −3"
    )
    grid(page, "x[2]").nth(24).hover()  # the middle of the input
    expect(page.locator("#step")).to_have_text("y[1, 1, 1]")
    assert page.evaluate("document.documentElement.scrollHeight") <= 720


def test_the_keyboard_steps_plays_and_switches(show, example):
    page = show(example.html)
    page.clock.install()
    for key, count in [("ArrowRight", 2), ("End", 18), ("ArrowRight", 1), ("ArrowLeft", 18)]:
        page.keyboard.press(key)
        expect(page.locator("#count")).to_have_text(f"{count} / 18")
    page.keyboard.press("Space")
    page.clock.run_for(3000)
    page.keyboard.press("Space")
    page.clock.run_for(3000)
    expect(page.locator("#count")).to_have_text("3 / 18")
    for key in ["Tab", "Tab", "Tab", "Enter"]:
        page.keyboard.press(key)
    expect(page.locator("h1")).to_have_text("Max pooling")
    expect(page.locator(":focus")).to_have_text("Max pooling")


def test_settings_change_the_formula_or_say_why_they_do_not_fit(show, example):
    page = show(example.html)
    press(page, "stride 1", "padding 2", "dilation 2")
    expect(page.locator("#formula")).to_contain_text("⌊(5 + 2·2 − 2·(3 − 1) − 1) / 1⌋ + 1 = 5")
    expect(grid(page, "y[0]")).to_have_count(25)
    press(page, "Max pooling", "padding 2")
    expect(page.get_by_role("alert")).to_contain_text("up to 1 fits")
    press(page, "padding 0", "Backward")
    expect(page.locator("#conclusion")).to_have_text("1 goes to ∂x[0, 1, 0].")
    expect(grid(page, "∂x[0]", ".winner")).to_have_text("1")


@pytest.mark.parametrize("width", [360, 1280])
def test_every_view_draws_within_the_screen(show, example, width):
    page, seen = show(example.html, width), 0
    for op in page.locator("#ops button").all():
        op.dispatch_event("click")
        for view in page.locator("#views button").all():
            view.dispatch_event("click")
            page.keyboard.press("End")
            expect(page.locator(".subject")).to_have_count(1)
            expect(page.locator("#conclusion")).to_be_in_viewport()
            assert page.evaluate("document.documentElement.scrollWidth") == width
            seen += 1
    assert seen == 13


def test_pages_in_one_notebook_keep_apart(show, example):
    page = show(f'<meta charset="utf-8">{example._repr_html_() * 2}', ready="iframe")
    first, second = (page.frame_locator("iframe").nth(index) for index in range(2))
    press(first, "Next step")
    expect(first.locator("#count")).to_have_text("2 / 18")
    expect(second.locator("#count")).to_have_text("1 / 18")
    assert page.frames[1].evaluate("document.documentElement.scrollHeight <= innerHeight")


@pytest.mark.parametrize("width", [360, 1280])
def test_a_network_shows_its_units_and_its_answer(show, network, width):
    html, model, image = network
    page = show(html, width)
    expect(page.locator(".layer")).to_have_count(12)
    expect(page.locator("#layers .weights")).to_have_count(6 + 16)
    page.get_by_label("3: Conv2d, map 2", exact=True).focus()
    page.keyboard.press("ArrowUp")
    unit, value = page.locator("#unit").inner_text().split(" = ")
    assert unit == "3: Conv2d, unit [2, 4, 5]"
    assert float(value.replace("−", "-")) == float(f"{model[:4](image)[0, 2, 4, 5]:.3g}")
    expect(page.locator("#field")).to_contain_text("rows 6 to 19, columns 8 to 21")
    expect(page.locator("#slices canvas")).to_have_count(6)
    box, whole = (page.locator(each).bounding_box() for each in ["#image .box", "#image"])
    assert (box["x"] - whole["x"], box["width"]) == pytest.approx(
        (whole["width"] * 8 / 28, whole["width"] / 2), abs=0.1
    )
    share = model(image).softmax(1)[0, 0]
    expect(page.locator("#classes")).to_contain_text(f"{MARKUP}{share:.1%}")
    assert page.evaluate("document.documentElement.scrollWidth") == width
