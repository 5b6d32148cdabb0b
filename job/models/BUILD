# The built-in models.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/setup:__pkg__",
    "//test:__subpackages__",
])

engine_library(
    name = "models",
    srcs = glob(["*.cc"]),
    hdrs = [
        "models.h",
        "transformers.h",
    ],
    implementation_deps = [
        "//core/base",
        "//core/ops",
        "//job/record",
    ],
    deps = [
        "//job:api",
        "//job/nn",
    ],
)
