"""Finding and doing things on the dashboard's pages."""


def rows(within):
    return within.locator("tbody tr")


def figure(page, label):
    return page.locator(".figures > div", has=page.get_by_text(label, exact=True)).locator("dd").first


def upload(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def paste(page, label, text):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_label(label, exact=True).focus()
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    page.keyboard.press("Control+V")
