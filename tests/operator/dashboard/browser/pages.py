"""What the browser tests do and see."""

from playwright.sync_api import expect


def sign_in(page, dashboard, token, route=""):
    page.goto(f"{dashboard.url}#/{route}")
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def open_tab(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def job_row(page, name):
    return page.locator("table.jobs tbody").filter(has=page.get_by_role("link", name=name, exact=True))


def chart(page, title):
    return page.get_by_role("figure", name=title, exact=True)


def expect_drawn(figure, colour="--line-0"):
    """The canvas really holds a line of this colour."""
    expect(figure.locator("canvas")).to_be_visible()
    count = """(canvas, name) => {
        const wanted = parseInt(getComputedStyle(canvas).getPropertyValue(name).slice(1), 16);
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const near = (at, shift) => Math.abs(data[at] - ((wanted >> shift) & 255)) < 3;
        let found = 0;
        for (let at = 0; at < data.length; at += 4) found += near(at, 16) && near(at + 1, 8) && near(at + 2, 0);
        return found;
    }"""
    assert figure.locator("canvas").evaluate(count, colour) > 20


def expect_no_markup_ran(page):
    assert page.locator("#planted, main img").count() == 0
    assert page.evaluate("window.ran") is None
