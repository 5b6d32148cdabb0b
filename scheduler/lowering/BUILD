# The passes that turn a rank's graph into a plan: layouts, order, actors and memory.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//scheduler:__pkg__",
    "//test:__subpackages__",
    "//tools:__subpackages__",
])

PUBLIC = [
    "passes.h",
    "plan_passes.h",
]

engine_library(
    name = "lowering",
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
        "//scheduler/rewrite",
    ],
    deps = [
        "//core/backend",
        "//core/graph",
        "//core/plan",
        "//scheduler:options",
    ],
)
