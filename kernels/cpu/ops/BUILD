# The CPU's other kernels.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//kernels/cpu:__pkg__",
    "//test:__subpackages__",
])

PUBLIC = []

engine_library(
    name = "ops",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    implementation_deps = [
        "//core/backend",
        "//core/backend:types",
        "//core/base",
        "//core/ops",
        "//kernels/cpu/runtime",
        "//kernels/cpu/vector:loops",
        "//kernels/shared",
    ],
    linkopts = ["-fopenmp"],
    openmp = True,
    deps = ["@env//:absl"],
)
