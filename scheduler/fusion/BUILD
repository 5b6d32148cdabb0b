# The passes that merge a rank's nodes into fewer kernels.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//scheduler:__pkg__",
    "//test:__subpackages__",
])

PUBLIC = ["passes.h"]

engine_library(
    name = "fusion",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    implementation_deps = [
        "//core/ops",
        "//scheduler/rewrite",
    ],
    deps = [
        "//core/backend",
        "//core/graph",
    ],
)
