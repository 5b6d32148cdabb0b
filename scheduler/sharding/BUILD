# The passes that place a graph on ranks and micro-batches, and cut it into one for each rank.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job/planner:__pkg__",
    "//scheduler:__pkg__",
    "//test:__subpackages__",
])

PUBLIC = [
    "passes.h",
    "schedule.h",
]

engine_library(
    name = "sharding",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    implementation_deps = [
        "//core/base",
        "//core/ops",
        "//scheduler/cost",
        "//scheduler/rewrite",
    ],
    deps = [
        "//core/graph",
        "//scheduler:options",
        "//scheduler/training",
    ],
)
