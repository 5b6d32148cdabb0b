# Streams, launches, compiling and tuning on a GPU.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//kernels/cuda:__pkg__",
    "//kernels/cuda/libraries:__pkg__",
    "//kernels/cuda/ops:__pkg__",
    "//test:__subpackages__",
])

PUBLIC = [
    "api.h",
    "choice_log.h",
    "compiler.h",
    "disk_cache.h",
    "launch.h",
    "ops.h",
    "stream.h",
    "trial.h",
    "tuning.h",
]

engine_library(
    name = "runtime",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = PUBLIC,
    ),
    hdrs = PUBLIC,
    implementation_deps = ["@env//:glog"],
    deps = [
        "//kernels/cuda:engine_headers",
        "//kernels/cuda/device:sources",
        "@cuda//:headers",
    ],
)
