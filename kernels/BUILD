load("//tools/bazel:rules.bzl", "engine_library")

# What the back ends share.
engine_library(
    name = "shared",
    srcs = ["iteration.cc"],
    hdrs = [
        "batch_norm_math.h",
        "cast.h",
        "iteration.h",
        "portable.h",
        "random.h",
    ],
    visibility = [
        "//kernels:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = ["//core:tensor"],
)
