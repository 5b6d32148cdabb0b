# Collectives among GPUs.

load("//tools/bazel:rules.bzl", "engine_library", "headers_only")

# The plug-in gets the engine's code from libsluice.so.
headers_only(
    name = "engine_headers",
    deps = [
        "//comm/control:peer_watch",
        "//core/backend",
    ],
)

# Whoever links this chooses what stands behind it: NCCL, or the simulated GPU.
engine_library(
    name = "communicator",
    srcs = ["communicator.cc"],
    hdrs = ["communicator.h"],
    visibility = [
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = [
        ":engine_headers",
        "@cuda//:headers",
        "@env//:absl",
    ],
)
