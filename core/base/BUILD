# Small helpers that depend on nothing of ours.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = ["//:__subpackages__"])

engine_library(
    name = "base",
    hdrs = [
        "cache_folder.h",
        "cause.h",
        "half.h",
        "hash.h",
        "names.h",
        "plural.h",
        "portable.h",
        "status.h",
    ],
    deps = ["@env//:absl"],
)
