"""The page at `/`, in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support.checkpoints import CHAT_TEMPLATE, edit_json, write_checkpoint
from support.hosts import saved
from support.servers import MODEL, saying, serving
from support.vision_models import picture, write_internvl

import turbo
from turbo.serve.errors import ApiError

MARKUP = (
    "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'></p></article>\n\n"
    '<a href="javascript:window.hacked = 1">天 &amp; 🙂</a>\n\ndata: [DONE]\n<style>* { display: none }</style>'
)
ENDLESS = {"ignore_eos": True, "logit_bias": {64: 100}}  # "a", again and again


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("there is no Chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def visit(browser):
    """Opens a server's page. It must raise nothing, break none of its own policy, and call only that server."""
    faults = []

    def note_error(line):
        if line.type == "error" and not line.text.startswith("Failed to load"):  # as the server's refusals are logged
            faults.append(line.text)

    with browser.new_context() as context:

        def open_page(server):
            page = context.new_page()
            page.on("pageerror", faults.append)
            page.on("console", note_error)
            page.on("request", lambda request: request.url.startswith(server.url + "/") or faults.append(request.url))
            page.goto(server.url)
            return page

        yield open_page
    assert faults == []


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def last_reply(page, part=".text"):
    """Once it has ended."""
    expect(page.locator("article").last).to_have_attribute("aria-busy", "false")
    return page.locator("article").last.locator(part).text_content()


def test_markup_stays_text(visit, server, cpu_engine):
    page = visit(server)
    with saying(cpu_engine, MARKUP):
        send(page, MARKUP)
        assert last_reply(page) == MARKUP
    assert page.locator(".user .text").text_content() == MARKUP
    assert page.locator("#turns .text *, #turns :is(script, img, a, style)").count() == 0
    assert page.evaluate("window.hacked") is None
    assert last_reply(page, ".note").startswith(f"{len(MARKUP.encode())} tokens")


def test_the_policy_refuses_markup_even_from_the_pages_own_script(browser, server):
    with browser.new_page() as page:
        page.goto(server.url)
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("markup => { document.body.innerHTML = markup }", MARKUP)


def test_the_model_is_sent_the_conversation_until_it_is_cleared(visit, server, cpu_engine):
    page = visit(server)
    expect(page.locator("#model")).to_have_text(MODEL)
    with saying(cpu_engine, "Yes") as prompts:
        for message in ("one", "two"):
            send(page, message)
            assert last_reply(page) == "Yes"
        page.get_by_role("button", name="Clear").click()
        expect(page.locator("article")).to_have_count(0)
        send(page, "three")
        assert last_reply(page) == "Yes"
    assert [re.findall(r"\n(\w+)<\|im_end", prompt) for prompt in prompts] == [
        ["one"],
        ["one", "Yes", "two"],
        ["three"],
    ]


@pytest.mark.parametrize("parser", ["default", "none"])
def test_reasoning_is_shown_apart_and_not_sent_back(visit, tmp_path, parser):
    folder = write_checkpoint(tmp_path).folder
    edit_json(folder / "tokenizer_config.json", chat_template=CHAT_TEMPLATE + "{# <think></think> #}")
    with (
        turbo.Engine(folder, device="cpu", threads=1, reasoning_parser=parser) as engine,
        serving(engine) as server,
        saying(engine, "<think>\nIs <b>it</b>?\n</think>\n\nIt is.") as prompts,
    ):
        page = visit(server)
        for _ in range(2):
            send(page, "Hi")
            assert (last_reply(page, ".reasoning"), last_reply(page)) == ("Is <b>it</b>?", "It is.")
        expect(page.get_by_text("Reasoning").last).to_be_visible()
        assert "assistant\nIt is.<|im_end|>" in prompts[1]


@pytest.mark.parametrize("button", ["Stop", "Clear"])
def test_figures_are_live_and_a_button_ends_the_request(visit, endless_engine, button):
    with serving(endless_engine, defaults=ENDLESS) as server:
        page = visit(server)
        send(page, "Hi")
        for figure in ("#reply-speed", "#server-speed"):
            expect(page.locator(figure)).to_have_text(re.compile(r"^[1-9][\d,]* tokens/s$"))
        expect(page.locator("#cache")).to_have_text(re.compile(r"[1-9].*% in use"))
        page.get_by_role("button", name=button).click()
        server.wait_until_idle()
        assert server.metrics()["lmdeploy:num_requests_failed"] == 1
        expect(page.locator("#cache")).to_have_text("0.0% in use")
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        expect(page.get_by_role("alert")).to_be_empty()
        expect(page.locator(".note")).to_have_text([re.compile("^Stopped")] if button == "Stop" else [])


def test_a_key_is_asked_for_and_metrics_are_not_needed(visit, cpu_engine):
    with serving(cpu_engine, keys=["sésame"], disable_metrics=True) as server, saying(cpu_engine, "Open"):
        page = visit(server)
        for key, message in (("wrong", "needs an API key"), ("sésame", "key is wrong")):
            expect(page.get_by_role("alert")).to_contain_text(message)
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Use key").click()
        expect(page.get_by_label("API key")).to_be_hidden()
        send(page, "Hi")
        assert last_reply(page) == "Open"
        expect(page.get_by_role("alert")).to_be_empty()
        expect(page.locator("#cache")).to_be_hidden()


def test_a_refused_message_is_explained_and_handed_back(visit, server):
    page = visit(server)
    send(page, "x" * 600)
    expect(page.get_by_role("alert")).to_contain_text("512")
    expect(page.get_by_label("Message")).to_have_value("x" * 600)
    expect(page.locator("article")).to_have_count(0)


def test_a_failure_within_a_reply_is_shown_as_text(visit, endless_engine):
    with serving(endless_engine, defaults=ENDLESS) as server:
        page = visit(server)
        send(page, "Hi")
        expect(page.locator(".assistant .text")).to_contain_text("aaa")
        server.service._inbox._loop.call_soon_threadsafe(server.service.fail_all, ApiError(503, "<b>a fault</b>"))
        expect(page.get_by_role("alert")).to_have_text("Error: <b>a fault</b>")
        assert last_reply(page, ".note").startswith("Failed")


def paste(page, data, event="paste"):
    script = """([bytes, name]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
        const fields = { clipboardData: transfer, dataTransfer: transfer, bubbles: true, cancelable: true };
        document.activeElement.dispatchEvent(new (name === "paste" ? ClipboardEvent : DragEvent)(name, fields));
    }"""
    count = page.locator("#attached img").count()
    page.evaluate(script, [list(data), event])
    expect(page.locator("#attached img")).to_have_count(count + 1)


def test_pasted_pictures_are_sent_and_stay_in_the_conversation(visit, tmp_path):
    with (
        turbo.Engine(write_internvl(tmp_path).folder, device="cpu", threads=1) as engine,
        serving(engine) as server,
        saying(engine, "A cat") as prompts,
    ):
        page = visit(server)
        paste(page, b"<html>")
        send(page, "one")
        expect(page.get_by_role("alert")).to_contain_text("is an HTML page")
        page.get_by_role("button", name="Remove this picture").click()

        for event in ("paste", "drop"):
            paste(page, saved(picture(30, 20)), event)
        for message in ("", "two"):
            send(page, message)
            assert last_reply(page) == "A cat"
        assert page.locator(".user img").evaluate_all("all => all.map((each) => each.naturalWidth)") == [30, 30]
        expect(page.locator("#attached img")).to_have_count(0)
    assert [prompt.count("<img>") for prompt in prompts] == [2, 2]
