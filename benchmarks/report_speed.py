"""Time the report on 1,000 runs beside that on 100: to write it, to open it, and to use it.

It needs Chromium and its driver on PATH. The runs are the benchmark's, with fresh noise.
"""

import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle, product
from pathlib import Path

import numpy as np
from commands import measure
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.ui import Select, WebDriverWait

from stability_gap.config.identity import folder_name
from stability_gap.runs import store
from stability_gap.runs.corrections import REVISION
from stability_gap.runs.writer import RunWriter

STORED = Path(__file__).parents[1] / "multirun_outputs" / "benchmark"
SEEDS, CONFIGURATIONS, ROUNDS = 20, (5, 50), 5


def store_runs(root: Path, configurations: int) -> None:
    random = np.random.default_rng(0)
    originals = cycle(store.read_run(folder) for folder in store.find_runs([STORED]))
    for number, seed in product(range(configurations), range(SEEDS)):
        run = next(originals)
        config = run.config | {"seed": seed}
        config["optimizer"] = {"name": "sgd", "lr": (number + 1) / 1000}
        noise = random.integers(-3, 4, run.curves.values.shape) / 20
        curves = replace(run.curves, values=(run.curves.values + noise).clip(0, 100))
        with RunWriter(root / folder_name(config), config) as writer:
            writer.finish(curves, {"diverged_at": None, "revision": REVISION})


def start_browser() -> webdriver.Chrome:
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        raise SystemExit("error: chromium and chromedriver must be on PATH.")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    flags = ["headless", "window-size=1366,768", "disable-gpu", "disable-dev-shm-usage"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def seconds_to_draw(browser: webdriver.Chrome, act: Callable[[], None]) -> float:
    start = time.perf_counter()
    act()
    WebDriverWait(browser, 120, poll_frequency=0.01).until(
        lambda page: page.execute_script("return document.body.dataset.state") == "ready"
    )
    browser.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")
    return time.perf_counter() - start


def use_page(browser: webdriver.Chrome, page: Path) -> dict[str, float]:
    def choose_task() -> None:
        Select(browser.find_element(By.ID, "task")).select_by_value("2")

    def click(selector: str) -> None:
        browser.find_element(By.CSS_SELECTOR, selector).click()

    browser.get("about:blank")
    actions: dict[str, Callable[[], None]] = {
        "open the page": partial(browser.get, page.as_uri()),
        "choose another task": choose_task,
        "sort the runs": partial(click, "#runs th[data-column=depth]"),
        "draw every configuration": partial(click, "#all"),
    }
    return {name: seconds_to_draw(browser, act) for name, act in actions.items()}


def main() -> None:
    columns = []
    with tempfile.TemporaryDirectory() as scratch, start_browser() as browser:
        for configurations in CONFIGURATIONS:
            root = Path(scratch, str(configurations))
            page = root / "report.html"
            store_runs(root, configurations)
            table = measure("-m", "stability_gap.aggregate", str(root))
            written = measure("-m", "stability_gap.report", str(root), "--out", str(page))
            rounds = [use_page(browser, page) for _ in range(ROUNDS)]
            column = {"aggregate, for scale (s)": table.seconds, "write (s)": written.seconds}
            column["size (MB)"] = page.stat().st_size / 1e6
            column |= {f"{k} (s)": statistics.median(r[k] for r in rounds) for k in rounds[0]}
            columns.append(column)
    few, many = columns
    print(f"{'runs':30}" + "".join(f"{n * SEEDS:8}" for n in CONFIGURATIONS) + "   ratio")
    for name in few:
        print(f"{name:30}{few[name]:8.2f}{many[name]:8.2f}{many[name] / few[name]:8.1f}")


if __name__ == "__main__":
    main()
