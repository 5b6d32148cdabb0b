load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "actor",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = ["//core:plan"],
)
