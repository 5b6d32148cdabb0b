# The primitive ops: their shape rules, gradients and shardings.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = ["//:__subpackages__"])

PUBLIC = [
    "attention.h",
    "build.h",
    "chain.h",
    "collectives.h",
    "composed.h",
    "cross_entropy.h",
    "given_gradient.h",
    "head.h",
    "norm.h",
    "ops.h",
    "recurrent.h",
]

engine_library(
    name = "ops",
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
        "@env//:glog",
    ],
    deps = [
        "//core:tensor",
        "//core/backend",
        "//core/graph",
    ],
)
