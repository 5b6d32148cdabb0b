# Programs and predictors: a job's plans, running.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/setup:__pkg__",
    "//job/train:__pkg__",
    "//test:__subpackages__",
])

PUBLIC = [
    "fair_shared_mutex.h",
    "ready_step.h",
    "runner.h",
    "weights.h",
]

engine_library(
    name = "runner",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    implementation_deps = [
        "//comm/ordered",
        "//core:tensor",
        "//core/backend:types",
        "//core/base",
        "//job/checkpoint:manifest",
        "//job/io",
        "//job/nn:headers",
        "//job/optim",
        "//job/record",
        "//kernels/cuda:target",
        "//scheduler/check",
        "//scheduler/cost",
        "@env//:dlpack",
        "@env//:glog",
    ],
    deps = [
        "//actor",
        "//job:api",
        "//job/checkpoint",
        "//job/compile",
        "//job/planner",
        "//job/ranks",
    ],
)
