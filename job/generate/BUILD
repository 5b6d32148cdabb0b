# Text generation.

load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "generate",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    implementation_deps = [
        "//core/base",
        "//job/data/text/tokenizer",
        "//job/nn",
    ],
    visibility = [
        "//job:__pkg__",
        "//test:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//job:api",
        "//job/setup",
        "@env//:json",
    ],
)
