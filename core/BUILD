# The public headers that every layer uses.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = ["//:__subpackages__"])

engine_library(
    name = "tensor",
    srcs = ["tensor.cc"],
    hdrs = [
        "initializer.h",
        "optimizer.h",
        "parallel.h",
        "sampling_options.h",
        "tensor.h",
    ],
    implementation_deps = ["//core/base"],
    deps = ["@env//:absl"],
)
