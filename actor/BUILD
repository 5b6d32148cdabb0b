# Runs plans.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

PUBLIC = [
    "actor.h",
    "executor.h",
    "host_link.h",
    "trace.h",
    "variable_store.h",
]

engine_library(
    name = "actor",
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
        "@env//:glog",
    ],
    deps = [
        "//core:tensor",
        "//core/backend",
        "//core/plan",
    ],
)
