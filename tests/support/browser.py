"""Looks at a page as Chromium shows it."""

MARKUP = "</title><script>window.ran=1</script><img src=x onerror='window.ran=1'>"


def plot(browser, title, expression):
    """Of the plot as Plotly has drawn it."""
    return browser.execute_script(
        f"const p = document.querySelector(`[aria-label='{title}'] .drawing`); return {expression}"
    )


def pointer(browser, element):
    from selenium.webdriver import ActionChains

    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
    return ActionChains(browser).move_to_element(element)


def zoom_by_dragging(browser):
    area = browser.find_element("css selector", "[aria-label=Loss] .nsewdrag")
    pointer(browser, area).click_and_hold().move_by_offset(40, 0).move_by_offset(60, 0).release().perform()


def resize(browser, width):
    metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def text_of(browser, selector):
    """In one call, since a live page may replace the element at any moment."""
    return browser.execute_script("return document.querySelector(arguments[0])?.innerText ?? ''", selector)
