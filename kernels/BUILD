load("//tools/bazel:rules.bzl", "engine_library")

# What the back ends share.
engine_library(
    name = "shared",
    srcs = [
        "iteration.cc",
        "nearest.cc",
    ],
    hdrs = [
        "batch_norm_math.h",
        "cast.h",
        "iteration.h",
        "nearest.h",
        "portable.h",
        "random.h",
    ],
    visibility = [
        "//kernels:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = ["//core:backend"],
)
