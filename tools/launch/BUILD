# Starts and watches the ranks of a node.

load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "launch",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "exit_status.h",
            "launcher.h",
        ],
    ),
    hdrs = [
        "exit_status.h",
        "launcher.h",
    ],
    visibility = [
        "//test:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//comm/control:launch_variables",
        "//core/backend:types",
        "//core/base",
        "@env//:absl",
    ],
)
