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
        "//comm:launch_variables",
        "//core:status",
        "//core:tensor",
        "@env//:absl",
    ],
)
