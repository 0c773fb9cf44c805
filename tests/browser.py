"""A report in a real browser."""

import os

from helpers import system_program
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

LAPTOP = 1366
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage")


def start_browser():
    program, driver = system_program("chromium"), system_program("chromedriver")
    options = webdriver.ChromeOptions()
    # Chromium looks up its makers' hosts even with its background networking off.
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.binary_location = program
    flags = ["headless", "no-first-run", *(f"disable-{q}" for q in QUIET)]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


class Page:
    def __init__(self, browser, path, width=LAPTOP):
        self.browser = browser
        size = {"width": width, "height": 768, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        browser.get("about:blank")
        browser.get(path.as_uri())
        self.settle()

    def run(self, script, *arguments):
        return self.browser.execute_script(script, *arguments)

    def wait(self, condition):
        return WebDriverWait(self.browser, 120, poll_frequency=0.05).until(lambda _: condition())

    def settle(self):
        self.wait(lambda: self.run("return document.body.dataset.state") == "ready")

    def find(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def find_all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """The text of each match that is not hidden."""
        return self.run(
            """return [...document.querySelectorAll(arguments[0])]
                .filter((found) => !found.closest("[hidden]")).map((found) => found.textContent)""",
            selector,
        )

    def reach(self, selector):
        found = self.find(selector)
        self.run("arguments[0].scrollIntoView({block: 'center', inline: 'end'})", found)
        return found

    def click(self, selector):
        self.reach(selector).click()
        self.settle()

    def choose(self, menu, text):
        Select(self.find(f"#{menu}")).select_by_visible_text(text)
        self.settle()

    def chosen(self, menu):
        return Select(self.find(f"#{menu}")).first_selected_option.text

    def options(self, menu):
        return self.texts(f"#{menu} option")

    def tick_only(self, *names):
        self.click("#none")
        for name in names:
            self.click(f"#key tbody tr:nth-child({self.column('key').index(name) + 1}) input")

    def column(self, table, short="configuration"):
        script = (
            "return [...document.querySelectorAll(arguments[0])].map((th) => th.dataset.column)"
        )
        heads = self.run(script, f"#{table} th")
        return self.texts(f"#{table} td:nth-child({heads.index(short) + 1})")

    def sort(self, table, short):
        self.click(f"#{table} th[data-column='{short}']")
        return self.column(table, short)

    def traces(self, chart="curves"):
        return self.run("return arguments[0].data", self.find(f"#{chart} .plot"))

    def lines(self, chart="curves"):
        return {trace["name"]: trace for trace in self.traces(chart) if "name" in trace}

    def range(self, chart="curves", axis="xaxis"):
        return self.run(f"return arguments[0].layout.{axis}.range", self.find(f"#{chart} .plot"))

    def pointer(self, chart="curves"):
        return webdriver.ActionChains(self.browser).move_to_element(
            self.reach(f"#{chart} .nsewdrag")
        )

    def drag(self, chart="curves"):
        """Zoom on the 120 pixels to the right of the chart's middle."""
        self.pointer(chart).click_and_hold().move_by_offset(60, 0).move_by_offset(
            60, 0
        ).release().perform()
        self.wait(lambda: self.chosen("view").startswith("steps"))
        self.settle()

    def double_click(self):
        """Click twice on the curves. The clock stands still, as a busy machine clicks slowly."""
        self.run("window.getTime = Date.prototype.getTime; Date.prototype.getTime = () => 1e13")
        self.pointer().double_click().perform()
        self.run("Date.prototype.getTime = window.getTime")

    def copy(self, table, form, row=None):
        """Copy a table in a form, or the command of one of its rows."""
        origin = {"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}
        self.browser.execute_cdp_cmd("Browser.grantPermissions", origin)
        self.click(f"#{table} " + (f"tr:nth-child({row}) input" if row else f"[data-copy={form}]"))
        self.wait(lambda: self.find(f"#{table} .copied").text.startswith("Copied"))
        return self.run("return navigator.clipboard.readText()")

    def save(self, chart, folder):
        folder.mkdir()
        behaviour = {"behavior": "allow", "downloadPath": str(folder)}
        self.browser.execute_cdp_cmd("Browser.setDownloadBehavior", behaviour)
        self.click(f"#{chart} .save")
        return self.wait(lambda: list(folder.glob("*.svg")))[0]

    def assert_clean(self):
        """The page raised no error and fetched nothing."""
        assert [e for e in self.browser.get_log("browser") if e["level"] == "SEVERE"] == []
        assert self.run("return performance.getEntriesByType('resource').length") == 0
