# Collectives among CPU ranks: through UCC, or within one process.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

PUBLIC = ["cpu_communicators.h"]

engine_library(
    name = "cpu",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    implementation_deps = [
        "//comm/control:peer_watch",
        "//core/base",
        "@env//:ucc",
    ],
    deps = [
        "//comm/control",
        "//core/backend",
    ],
)
