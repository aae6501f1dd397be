"""`tokenmill dashboard` on a generated run of a million steps, timed in Chromium.

It needs playwright, and Chromium on the PATH. Each time ends when the charts are drawn.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import sync_playwright

from tokenmill.machine import free_port

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# Runs an action in the page, and gives the seconds until the frame after the charts have changed.
TIMED = """action => new Promise((resolve) => {
    const began = performance.now();
    const done = () => resolve((performance.now() - began) / 1000);
    const watcher = new MutationObserver(() => {
        watcher.disconnect();
        requestAnimationFrame(() => setTimeout(done));
    });
    watcher.observe(document.querySelector(".latest"), { childList: true });
    ({
        refresh: () => document.dispatchEvent(new Event("visibilitychange")),
        zoom: () => {
            const area = document.querySelector(".u-over");
            const { left, top, width } = area.getBoundingClientRect();
            for (const [kind, share] of [["down", 0.4], ["move", 0.6], ["up", 0.6]]) {
                const place = { clientX: left + share * width, clientY: top + 9, movementX: 1 };
                area.dispatchEvent(new MouseEvent(`mouse${kind}`, { ...place, bubbles: true }));
            }
        },
        unzoom: () => document.querySelector("#unzoom").click(),
    })[action]();
})"""


def append_rows(file, first, last):
    """The keys and the digits of a dense run, which validates and samples as by default."""
    random = np.random.default_rng(first)
    with file.open("a") as out:
        for step in range(first, last + 1):
            noise = (1 + 0.02 * random.standard_normal(5)).tolist()
            loss = 2 + 7 * step**-0.25
            row = {
                "step": step,
                "loss": loss * noise[0] * (2 if step % 170_001 == 0 else 1),
                "epoch": step / 700_001,
                "grad_norm": 0.5 * noise[1],
                "learning_rate": 0.03 / (1 + step / 300_001),
                "tokens_per_s": 4e5 / noise[2],
                "workers": 8,
                "step_s": 0.6 * noise[2],
                "data_wait_s": 1e-5 * noise[3],
                "mfu": 0.4 / noise[2],
                "peak_memory_bytes": 61_000_000_000,
            }
            if step % 100 == 0:
                row |= {"validation_loss": loss * noise[4], "validation_bits_per_byte": loss / 3}
            if step % 500 == 0:
                row["samples"] = ["It was a long run. " * 10]
            out.write(json.dumps(row) + "\n")


def measure(browser, file, step):
    """Returns the figures, and the run's new last step."""
    port, began = free_port(), time.perf_counter()
    command = [sys.executable, "-m", "tokenmill_jobs", "dashboard", file.parent, f"--port={port}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert "is at" in (line := server.stderr.readline()), line
            figures = {"start_s": time.perf_counter() - began}
            page = browser.new_page(viewport={"width": 1600, "height": 1000})

            def wait_for(text):
                page.wait_for_function("text => runs.innerText.includes(text)", arg=text)

            began = time.perf_counter()
            page.goto(f"http://127.0.0.1:{port}")
            wait_for("step ")
            figures["first_curves_s"] = time.perf_counter() - began
            wait_for(f"step {step:,}")
            figures["whole_run_s"] = time.perf_counter() - began
            began = time.perf_counter()
            page.reload()
            wait_for(f"step {step:,}")
            figures["reload_s"] = time.perf_counter() - began

            append_rows(file, step + 1, step + 10)
            for action in ("refresh", "zoom", "unzoom"):
                figures[f"{action}_s"] = page.evaluate(TIMED, action)
            wait_for(f"step {step + 10:,}")
            figures["server_mb"] = psutil.Process(server.pid).memory_info().rss / 1e6
            page.close()
            return figures, step + 10
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        file, step, trials = Path(folder, "metrics.jsonl"), arguments.steps, []
        append_rows(file, 1, step)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        for _ in range(arguments.repeats):
            figures, step = measure(browser, file, step)
            trials.append(figures)
        medians = {key: round(statistics.median(t[key] for t in trials), 3) for key in trials[0]}
        print(
            json.dumps(
                {"steps": arguments.steps, "file_mb": file.stat().st_size // 10**6} | medians
            )
        )


if __name__ == "__main__":
    main()
