load("//tools/bazel:rules.bzl", "shared_engine")

# For the tests that hold the manual to the code.
filegroup(
    name = "manual",
    srcs = ["README.md"] + glob([
        "docs/*.json",
        "docs/*.md",
    ]),
    visibility = ["//test:__subpackages__"],
)

# The engine: libsluice.so, and `:sluice` for programs that link it.
shared_engine(
    name = "sluice",
    header = "job/sluice.h",
    visibility = ["//visibility:public"],
    deps = ["//job"],
)
