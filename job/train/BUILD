# The trainer: a run's loop, folder, figures and checkpoints.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/setup:__pkg__",
    "//test:__subpackages__",
    "//tools:__subpackages__",
])

engine_library(
    name = "train",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    implementation_deps = [
        "//comm/control:launch_variables",
        "//core/ops",
        "//job/checkpoint",
        "//job/checkpoint:manifest",
        "//job/config",
        "//job/config:scalars",
        "//job/cuda:loader",
        "//job/nn:headers",
        "//job/ranks",
        "//job/runner",
        "@env//:glog",
        "@env//:json",
    ],
    deps = [
        "//core/backend:types",
        "//core/base",
        "//job:api",
        "//job/data",
        "//job/data/image",
        "//job/data/sources",
        "//job/io",
        "//job/observe",
        "//job/record",
    ],
)
