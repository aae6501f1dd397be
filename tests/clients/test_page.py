import shutil

from playwright.sync_api import expect, sync_playwright

from tests.serve.service import KEY

MARKUP = "<img src=x onerror=\"document.title='run'\"> <b>bold</b>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def test_the_page_chats_completes_and_shows_markup_as_text(smol, tmp_path):
    base, fetched, errors = f"http://127.0.0.1:{smol.port}/", [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 900, "height": 640})
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=60_000)

        def send(text):
            page.get_by_label("Your text").fill(text)
            page.keyboard.press("Enter")
            expect(page.get_by_role("status")).to_contain_text("a second")

        page.goto(base)
        page.get_by_label("API key").fill(KEY)
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Most tokens").fill("40")
        expect(page.locator("#model")).to_have_text("m")
        send("What is a heron?")
        send(MARKUP)
        expect(page.locator(".user").last).to_have_text(MARKUP)
        assert "bird" in page.locator(".answer").first.inner_text()
        page.screenshot(path=tmp_path / "chat.png")

        page.get_by_label("Mode").select_option("completion")
        send(f"{MARKUP}\n{MARKUP}\n{MARKUP}\n")
        assert MARKUP in page.locator(".answer").inner_text()
        assert (page.locator("main img, main b").count(), page.title()) == (0, "tokenmill")

        page.get_by_label("Most tokens").fill("9000")
        page.get_by_label("Your text").fill("Hi")
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("status")).to_contain_text("the limit is 4096")
        expect(page.get_by_label("Your text")).to_have_value("Hi")
    assert errors == []
    assert all(url.startswith(base) for url in fetched)
