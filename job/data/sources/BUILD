# The stock sources of samples.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/setup:__pkg__",
    "//job/train:__pkg__",
    "//test:__subpackages__",
])

engine_library(
    name = "sources",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    implementation_deps = [
        "//core/backend:types",
        "//core/base",
        "//job/config",
        "//job/data/text/corpus",
        "//job/nn:headers",
        "//kernels/cpu",
        "//kernels/cpu/runtime",
    ],
    deps = [
        "//job:api",
        "//job/config:job_proto",
        "//job/data",
        "//job/data/image",
    ],
)
