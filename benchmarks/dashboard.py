"""How long each page and filter of the dashboard takes in Chromium, with a large MIOpen find-db imported.

    python benchmarks/dashboard.py FIND_DB [OTHER_FIND_DB...] [--rounds 3] [--folder DIR]

It needs Playwright and chromium. A time runs from changing the address, or pressing the button, to the first frame
drawn with the data. The service and the browser share the machine. Each case counts with the median of its rounds,
and the first visit, which fills caches, is shown beside it. Files of a second device give Compare something to show.
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, get_args
from urllib.parse import urlencode

import httpx
from playwright.sync_api import Page, sync_playwright

from harness.service import private_service
from hipfind.perfdb.browse.listing import Sort

LIMIT_MS = 300
MEASURED = "conv -n 1 -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -p 1 -q 1 -F 1"
WORDS = (
    "64x56x56",
    "conv",
    "nothing-has-this",
    "fp16 nhwc 3x3",
    "groups:32",
    "conv bwd data stride 2",
    "ConvBinWinograd",
)
WORKLOAD_PROBLEMS = 50

WHEN_DRAWN = """async ([hash, button, selector]) => {
    const start = performance.now();
    const old = document.querySelector(selector);
    if (hash) location.hash = hash;
    if (button) document.querySelector(button).click();
    await new Promise((resolve) => {
        const check = () => ![null, old].includes(document.querySelector(selector)) && resolve();
        new MutationObserver(check).observe(document.body, { childList: true, subtree: true });
    });
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    const failure = document.querySelector("[role=alert]");
    if (failure) throw new Error(failure.textContent);
    return performance.now() - start;
}"""
NOTE_FIRST_FRAME = """window.drawn = new Promise((resolve) => new MutationObserver(() => {
    if (document.querySelector("h1")) requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
}).observe(document, { childList: true, subtree: true }));"""

Case = tuple[str, str, Callable[[Page], float]]
"""A group, a name, and what gives its milliseconds."""


def address(name: str, **params: Any) -> str:
    return f"#/{name}?{urlencode({key: value for key, value in params.items() if value is not None})}"


def visit(target: str, page: Page) -> float:
    if page.url.endswith(target):
        visit(address("find", away=1), page)
    return float(page.evaluate(WHEN_DRAWN, [target, None, "h1"]))


def submit(target: str, text: str, button: str, selector: str, page: Page) -> float:
    visit(target, page)
    page.fill("textarea", text)
    return float(page.evaluate(WHEN_DRAWN, [None, button, selector]))


def reload(target: str, page: Page) -> float:
    visit(target, page)
    page.reload()
    return float(page.evaluate("drawn"))


def cases(http: httpx.Client, device: str, job_id: str) -> Iterator[Case]:
    def shown(group: str, name: str, **params: Any) -> Case:
        return group, address(name, **params), partial(visit, address(name, **params))

    listed = http.get("/v1/results", params={"device": device, "sort": "flops", "limit": WORKLOAD_PROBLEMS}).json()
    imported = [result["network_config"] for result in listed["results"]]
    choices = http.get("/v1/results").json()["choices"]
    miopen = {"library": "miopen", "device": device}

    yield shown("Overview", "")
    yield shown("Overview", "", misses="miopen")
    for facet, values in choices.items():
        ranked = sorted(values, key=values.get)
        for value in ranked if len(ranked) <= 8 else (ranked[0], ranked[len(ranked) // 2], ranked[-1]):
            yield shown("Problems: one filter", "problems", **{facet: value})
    for sort in get_args(Sort):
        for order in ("asc", "desc"):
            yield shown("Problems: sorted", "problems", sort=sort, order=order)
        yield shown("Problems: filtered and sorted", "problems", sort=sort, dtype="fp16", layout="NCHW", **miopen)
    for sort in ("updated", "time"):
        yield shown("Problems: page 100", "problems", sort=sort, offset=4950)
        for words in WORDS:
            yield shown("Problems: words", "problems", q=words, sort=sort)
    for uncounted in ({"fusion": "any"}, {"fusion": "none"}, {"math": "tf32"}, {"caveat": "outdated"}):
        yield shown("Problems: one filter", "problems", **uncounted)
    yield shown("One problem", "problems", q=imported[1], **miopen)
    yield shown("One problem", "problem", problem=imported[0], **miopen)
    yield shown("One problem", "problem", problem=MEASURED)
    yield shown("Find", "find")
    for text, terms in ((imported[0], miopen), (MEASURED, {})):
        yield "Find", text, partial(submit, address("find", **terms), text, "form .primary", "table")
    yield shown("Jobs", "jobs")
    yield shown("Jobs", "job", id=job_id)
    workload = "\n".join(imported)
    yield "Jobs", "coverage", partial(submit, address("jobs", **miopen), workload, "form button", ".shares")
    yield shown("Compare", "compare")
    for side in http.get("/v1/diff/sides").json()["sides"]:
        if side["library"] == "miopen" and side["device"] != device:
            pair = {"old_device": device, "new_device": side["device"], "new_version": side["version"]}
            yield shown("Compare", "compare", library="miopen", **pair)
    yield shown("Import", "import")
    for name in ("", "problems"):
        yield "Reloading the tab", address(name), partial(reload, address(name))


def fill(http: httpx.Client, files: list[Path]) -> tuple[str, str]:
    """Imports the files and measures one problem. Gives the first file's device and a job's id."""
    devices = []
    for path in files:
        report = http.post("/v1/import", params={"name": path.name}, content=path.read_bytes()).raise_for_status()
        devices += report.json()["devices"]
    job = http.post("/v1/jobs", json={"workload": MEASURED, "effort": "find"}).raise_for_status().json()
    http.get(f"/v1/jobs/{job['id']}/events")  # it ends with the job
    return devices[0], job["id"]


def measure(url: str, all_cases: list[Case], rounds: int) -> dict[str, dict[str, list[float]]]:
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.add_init_script(NOTE_FIRST_FRAME)
        page.goto(f"{url}/#/import")
        page.evaluate("drawn")
        for _ in range(rounds):
            for group, name, run in all_cases:
                times[group][name].append(run(page))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the perf db and the compile cache for another run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        with (
            private_service("cpu", str(folder / "perf.db"), folder / "cache", folder / "log") as url,
            httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
        ):
            all_cases = list(cases(http, *fill(http, arguments.files)))
            print(f"{http.get('/v1/results').json()['total']:,} results\n")
            times = measure(url, all_cases, arguments.rounds)

    print("| Page | Cases | Median, ms | Slowest, ms | Slowest first visit, ms |\n| --- | ---: | ---: | ---: | ---: |")
    for group, members in times.items():
        medians, first = [median(each) for each in members.values()], max(each[0] for each in members.values())
        print(f"| {group} | {len(medians)} | {median(medians):.0f} | {max(medians):.0f} | {first:.0f} |")
    ranked = sorted(((median(each), name) for members in times.values() for name, each in members.items()))
    print("\nThe slowest:", *(f"{ms:5.0f} ms  {name[:100]}" for ms, name in ranked[:-6:-1]), sep="\n")
    if ranked[-1][0] >= LIMIT_MS:
        raise SystemExit(f"some cases take {LIMIT_MS} ms or more")


if __name__ == "__main__":
    main()
