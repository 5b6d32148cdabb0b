# The commands that take a job file.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//test:__subpackages__",
    "//tools:__subpackages__",
])

MOVED = [
    "//job/data/sources",
    "//job/setup",
    "//tools/cli/commands",
]

engine_library(
    name = "train",
    srcs = glob(["*.cc"]) + [package + ":srcs" for package in MOVED],
    hdrs = glob(["*.h"]) + [package + ":hdrs" for package in MOVED],
    implementation_deps = [
        "//core/base",
        "//core/ops",
        "//job/checkpoint",
        "//job/checkpoint:manifest",
        "//job/config:scalars",
        "//job/cuda:loader",
        "//job/files",
        "//job/models",
        "//job/nn",
        "//job/nn:headers",
        "//job/observe",
        "//job/planner",
        "//job/ranks",
        "//job/runner",
        "//kernels/cpu",
        "//kernels/cpu/runtime",
        "@env//:glog",
    ],
    joined = False,
    deps = [
        "//core:tensor",
        "//core/backend:types",
        "//core/graph",
        "//job:api",
        "//job/config",
        "//job/config:job_proto",
        "//job/data",
        "//job/data/image",
        "//job/io",
        "//job/onnx",
        "//job/record",
        "@env//:json",
    ],
)
