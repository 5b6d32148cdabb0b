load("//tools/bazel:rules.bzl", "shared_engine")

exports_files(["README.md"])

# The engine: libsluice.so, and `:sluice` for programs that link it.
shared_engine(
    name = "sluice",
    header = "job/sluice.h",
    visibility = ["//visibility:public"],
    deps = ["//job"],
)
