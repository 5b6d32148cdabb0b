load("//tools/bazel:rules.bzl", "engine_library")

# What the back ends share.
engine_library(
    name = "shared",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//job/image:__pkg__",
        "//kernels:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = ["//core:backend"],
)
