"""Checks the tree, or the given files, with every formatter and linter. Run it through tools/lint."""

import argparse
import fnmatch
import functools
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from compile_commands import ROOT, compile_flags, parts_of

TOOLS = Path(sys.executable).parent
INCLUDE = re.compile(r'^\s*#\s*include "([^"]+)"', re.MULTILINE)
PLACE_IN_JOINED = re.compile(r"^(.+\.joined\.cc):(\d+)", re.MULTILINE)
GENERATED = Path("bazel-out/k8-opt/bin")
GTEST = "external/env/gtest_include"


def place_in_source(place: re.Match[str]) -> str:
    parts, line = parts_of(place[1]), int(place[2])
    start = max(start for start in parts if start < line)
    return f"{parts[start]}:{line - start}"


def run(tool: str, *arguments: str) -> bool:
    result = subprocess.run([TOOLS / tool, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode != 0:
        report = PLACE_IN_JOINED.sub(place_in_source, result.stdout.decode(errors="replace"))
        print(f"{report}{tool} failed", flush=True)
    return result.returncode == 0


def matching(files: list[str], *patterns: str) -> list[str]:
    return [file for file in files if any(fnmatch.fnmatch(Path(file).name, p) for p in patterns)]


def is_shell_script(file: str) -> bool:
    with open(file, "rb") as stream:
        return file.endswith(".sh") or stream.readline(64).startswith(b"#!/usr/bin/env bash")


@functools.cache
def direct_includes(file: Path) -> list[Path]:
    names = INCLUDE.findall(file.read_text())
    return [path for name in names for path in (Path(name), GENERATED / name) if path.is_file()]


@functools.cache
def with_project_headers(source: str) -> set[Path]:
    found = set()
    pending = [Path(source)]
    while pending:
        if (file := pending.pop()) not in found:
            found.add(file)
            pending += direct_includes(file)
    return found


def settings_of(unit: str) -> list[Path]:
    """The nearest first. A joined file lies outside the folder of its parts, where clang-tidy would look."""
    folders = Path(next(iter(parts_of(unit).values()))).parents
    return [folder / ".clang-tidy" for folder in folders if (folder / ".clang-tidy").exists()]


def pass_marker(source: str, flags: list[str], cache: Path) -> Path:
    """Libraries' headers need no hashing, as the flags name their pinned environment."""
    digest = hashlib.sha256(repr((TOOLS, source, flags)).encode())
    for file in sorted(with_project_headers(source)) + settings_of(source):
        digest.update(file.read_bytes())
    return cache / digest.hexdigest()


def precompile_flags(flags: list[str]) -> tuple[str, ...]:
    """What of a file's flags bears on the common headers, plus GoogleTest's header for a test."""
    kept = ["-isystem", "external/env/absl_include"]
    if GTEST in flags:
        kept += ["-isystem", GTEST, "-include", "gtest/gtest.h"]
    unrelated = ("-I", "-iquote", "-isystem", "-DGLOG_", "-DPROTOBUF_")
    return (*kept, *(flag for flag in flags if flag.startswith("-") and not flag.startswith(unrelated)))


def tidy(flags: dict[str, list[str]], cache: Path) -> bool:
    """Checks those of the files that have not passed before."""
    cache.mkdir(parents=True, exist_ok=True)
    markers = {source: pass_marker(source, flags[source], cache) for source in flags}
    pending = sorted(source for source in flags if not markers[source].exists())
    kinds = Counter(precompile_flags(flags[source]) for source in pending)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        precompiled = {kind: f"{folder}/{i}.pch" for i, (kind, uses) in enumerate(kinds.items()) if uses > 1}

        def precompile(kind: tuple[str, ...]) -> bool:
            header = ("-x", "c++-header", "tools/bazel/common_headers.h")
            return run("clang++-22", *kind, "-fpch-instantiate-templates", *header, "-o", precompiled[kind])

        def check(source: str) -> bool:
            pch = precompiled.get(precompile_flags(flags[source]))
            extra = ["-include-pch", pch] if pch else []
            settings = f"--config-file={settings_of(source)[0]}"
            passed = run("clang-tidy", "--quiet", settings, source, "--", *flags[source], *extra)
            if passed:
                markers[source].touch()
            return passed

        return all(pool.map(precompile, precompiled)) and list(pool.map(check, pending)).count(False) == 0


def package_of(file: str) -> str:
    return "/".join(next(folder for folder in Path(file).parents if (folder / "BUILD").exists()).parts)


def tidy_all(files: list[str], cache: Path, apart: bool) -> bool:
    """A header is checked as part of a source file that includes it."""
    flags = compile_flags(" + ".join(sorted({f"//{package_of(file)}:all" for file in files})))
    if apart:
        flags = {source: flags[unit] for unit in flags for source in parts_of(unit).values()}
    units = {source: unit for unit in flags for source in parts_of(unit).values()}
    sources = {units[file] for file in files if file in units}
    unbuilt = [file for file in matching(files, "*.cc") if file not in units]
    for header in matching(files, "*.h"):
        users = (unit for unit in [*sources, *flags] if Path(header) in with_project_headers(unit))
        if user := next(users, None):
            sources.add(user)
        else:
            unbuilt.append(header)
    if unbuilt:
        print("clang-tidy skips what no C++ target here compiles:", *unbuilt)
    return tidy({source: flags[source] for source in sources}, cache)


def project_files() -> list[str]:
    listing = subprocess.check_output(["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True)
    return [file for file in listing.split("\0") if (ROOT / file).is_file()]


def select(files: list[str], paths: list[Path]) -> list[str]:
    selected = []
    for path in paths:
        under = [file for file in files if (ROOT / file).is_relative_to(path.resolve())]
        if not under:
            raise SystemExit(f"{path} is not a file or folder of the project")
        selected += under
    return selected


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/lint", description=__doc__)
    parser.add_argument("--cache", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--fix", action="store_true", help="reformat instead of objecting to the format")
    parser.add_argument("--apart", action="store_true", help="check each C++ file alone, which takes longer")
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT], help="files or folders")
    options = parser.parse_args()
    files = select(project_files(), options.paths)
    os.chdir(ROOT)

    fix = options.fix
    cpp = matching(files, "*.c", "*.cc", "*.h", "*.cu", "*.cuh")
    python = matching(files, "*.py")
    starlark = matching(files, "BUILD", "WORKSPACE", "*.BUILD", "*.bzl")
    checks = [
        (["clang-format", "-i"] if fix else ["clang-format", "--dry-run", "--Werror"], cpp),
        (["buildifier", "-lint=warn", "-mode=fix" if fix else "-mode=check"], starlark),
        (["ruff", "format"] if fix else ["ruff", "format", "--diff"], python),
        (["ruff", "check"], python),
        (["mypy"], [file for file in python if not file.startswith("test/")]),
        (
            ["shellcheck", "--external-sources", "--source-path=SCRIPTDIR"],
            list(filter(is_shell_script, files)),
        ),
    ]
    results = [run(*command, *chosen) for command, chosen in checks if chosen]
    if cpp:
        results.append(tidy_all(cpp, options.cache, options.apart))
    print(f"lint: {'clean' if all(results) else 'FAILED'}")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
