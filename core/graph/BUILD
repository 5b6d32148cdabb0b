# The graph, and what defines an op.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = ["//:__subpackages__"])

engine_library(
    name = "graph",
    srcs = [
        "graph.cc",
        "op.cc",
        "signatures.cc",
    ],
    hdrs = [
        "graph.h",
        "op.h",
        "signatures.h",
    ],
    implementation_deps = [
        "//core/base",
        "@env//:glog",
    ],
    deps = [
        "//core:tensor",
        "//core/backend",
        "//core/backend:types",
    ],
)
