#!/usr/bin/env python3
"""Runs the commands and code that the manual's pages show, and follows their links."""

import argparse
import contextlib
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^ *```([^\n]*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
COMPILED = [ROOT / "test/docs/manual_test.cc", *ROOT.glob("examples/**/*.cc")]
CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("SLUICE_CACHE") or CACHE_HOME / "sluice")
SECONDS_FOR_A_PAGE = 900

JOB = """
model:
  resnet: {depth: 18, blocks: [1, 1], width: 8, stem: small, classes: 10}
data: {train: {synthetic: {shape: [3, 8, 8]}}, batch: 64}
optimizer: {sgd: {lr: 0.01}}
steps: 20
checkpoint: {every: 10}
"""


def furnish(folder):
    """What a reader is taken to have: a checkout, and a job, a model, inputs and a program of their own."""
    for name in ("sluice", "examples", "tools", "docs"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "job.yaml").write_text(JOB)
    shutil.copy(ROOT / "test/job/onnx/exports/recipe.onnx", folder / "model.onnx")
    shutil.copy(shutil.which("true"), folder / "my_trainer")
    size = 2 * 3 * 8 * 8 * 4
    images = {"dtype": "F32", "shape": [2, 3, 8, 8]}
    header = {"input": images | {"data_offsets": [0, size]}, "x": images | {"data_offsets": [size, 2 * size]}}
    text = json.dumps(header).encode()
    (folder / "in.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(2 * size))


def run(blocks):
    """As one script, so that a block sees the variables of those before it."""
    if all(language == "sh" for language, _ in blocks):
        command = ["bash", "-euxo", "pipefail", "-c", "".join(code for _, code in blocks)]
    else:
        shell = "__import__('subprocess').run(['bash', '-euxo', 'pipefail', '-c', {!r}], check=True)\n"
        script = "".join(shell.format(code) if language == "sh" else code for language, code in blocks)
        command = [ROOT / "tools/pytorch", "--sluice", "-c", script]
    with tempfile.TemporaryDirectory() as folder:
        furnish(Path(folder))
        places = {"HOME": folder, "XDG_CACHE_HOME": str(CACHE_HOME), "SLUICE_CACHE": str(CACHE)}
        result = subprocess.run(
            ["timeout", str(SECONDS_FOR_A_PAGE), *command],
            cwd=folder,
            env=os.environ | places,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    if result.returncode != 0:
        output = result.stdout[-4000:].decode(errors="replace")
        yield f"its commands end with status {result.returncode}:\n{output}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^) ]+)\)", BLOCK.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"the link {link} leads nowhere"


def without_spacing(code):
    return re.sub(r"\s", "", code)


def faults_of(page):
    yield from broken_links(page)
    blocks = [(language, textwrap.dedent(code)) for language, code in BLOCK.findall(page.read_text())]
    compiled = without_spacing("".join(source.read_text() for source in COMPILED))
    for language, code in blocks:
        if language == "cpp" and without_spacing(code) not in compiled:
            yield f"no test or example has this code:\n{code}"
        if language == "sh no-run":
            named = re.findall(r"(?<![\w/])(?:tools|test|examples|docs)/[\w./-]+", code)
            yield from (f"there is no {path}" for path in named if not (ROOT / path).exists())
    if runnable := [block for block in blocks if block[0] in ("sh", "python")]:
        yield from run(runnable)


@contextlib.contextmanager
def calibration_set_aside():
    """A page calibrates the planner, which must not replace the developer's own figures."""
    rates, aside = CACHE / "rates", CACHE / f"rates.{os.getpid()}"
    with contextlib.suppress(FileNotFoundError):
        rates.rename(aside)
    try:
        yield
    finally:
        shutil.rmtree(rates, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
            aside.rename(rates)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    everything = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
    parser.add_argument("pages", nargs="*", type=Path, default=everything)
    pages = parser.parse_args().pages
    failed = 0
    with calibration_set_aside():
        for page in pages:
            start = time.monotonic()
            faults = list(faults_of(page))
            print(
                f"{page.name}: {'FAILED' if faults else 'ok'} ({time.monotonic() - start:.0f} s)",
                *faults,
                sep="\n  ",
                flush=True,
            )
            failed += bool(faults)
    print(f"{len(pages) - failed} passed, {failed} failed, 0 skipped")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
