# What each command does.

load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "commands",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//test:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//:sluice",
        "@env//:protobuf",
    ],
)
