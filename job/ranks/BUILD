# A rank's place in its job: its peers and its device.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
    "//tools:__subpackages__",
])

engine_library(
    name = "ranks",
    srcs = [
        "backend.cc",
        "cluster.cc",
    ],
    hdrs = [
        "backend.h",
        "cluster_state.h",
    ],
    implementation_deps = [
        "//comm/control",
        "//comm/control:frame",
        "//comm/cpu",
        "//core/base",
        "//job/cuda:loader",
        "//kernels/cpu",
        "//kernels/cpu/runtime",
        "//kernels/cuda:target",
    ],
    deps = [
        "//core/backend",
        "//job:api",
        "//job/record",
    ],
)
