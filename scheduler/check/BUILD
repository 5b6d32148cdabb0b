# Checks of graphs and plans, which share no logic with the passes.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//scheduler:__pkg__",
    "//test:__subpackages__",
])

PUBLIC = [
    "checker.h",
    "conversation.h",
    "verify.h",
]

engine_library(
    name = "check",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    implementation_deps = [
        "//core/backend",
        "//core/base",
        "//core/ops",
    ],
    deps = [
        "//core/graph",
        "//core/plan",
    ],
)
