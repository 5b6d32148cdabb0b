load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "scheduler",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = [
        "//core",
        "//core:plan",
    ],
)
