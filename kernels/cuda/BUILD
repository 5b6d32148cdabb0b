load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

# The part that is in libsluice.so, and needs no toolkit.
engine_library(
    name = "target",
    srcs = [
        "target.cc",
        "tiling.cc",
    ],
    hdrs = [
        "device/geometry.h",
        "target.h",
        "tiling.h",
    ],
    deps = [
        "//core:backend",
        "//kernels:shared",
    ],
)
