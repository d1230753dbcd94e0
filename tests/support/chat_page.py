"""What the tests of the page do as a user, and the screens on which they do it."""

import psutil
from playwright.sync_api import expect

DESKTOP = {"viewport": {"width": 1440, "height": 900}}
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
SCREENS = {"desktop": DESKTOP, "phone": PHONE}
ENDLESS = "</think>\n\n" + "yyy " * 7000  # a reply that lasts until the test stops it


def process_of(server):
    """Returns the process of a scripted server. On Windows, that is the child of the virtual environment's launcher."""
    return [child for child in psutil.Process().children(recursive=True) if str(server.folder) in child.cmdline()][-1]


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def last_reply(page):
    return page.locator(".reply").last


def press_sending_key(page):
    is_phone = page.viewport_size == PHONE["viewport"]
    page.keyboard.press("Control+Enter" if is_phone else "Enter")


def send(page, text):
    page.fill("#message", text)
    press_sending_key(page)


def chat(page, text):
    """Sends a message, and returns when its reply has ended."""
    earlier_replies = page.locator(".reply").count()
    send(page, text)
    expect(button(page.locator(".reply").nth(earlier_replies), "Retry")).to_be_visible()


def set_options(page, **values):
    button(page, "Options").click()
    for name, value in values.items():
        page.fill(f"#options [name={name}]", str(value))
    button(page, "Save").click()


def attach(page, name, data, media_type="text/plain"):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach").click()
    chooser.value.set_files({"name": name, "mimeType": media_type, "buffer": data})
