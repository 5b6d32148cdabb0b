load("//tools/bazel:rules.bzl", "cuda_library", "engine_library", "headers_only")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

# The part that is in libsluice.so, and needs no toolkit.
engine_library(
    name = "target",
    srcs = [
        "target.cc",
        "tiling.cc",
    ],
    hdrs = [
        "device/geometry.h",
        "target.h",
        "tiling.h",
    ],
    deps = [
        "//core:backend",
        "//kernels:shared",
    ],
)

# The plug-in gets the engine's code from libsluice.so.
headers_only(
    name = "engine_headers",
    deps = [":target"],
)

cc_library(
    name = "device_sources",
    textual_hdrs = glob([
        "device/*.cu",
        "device/*.cuh",
    ]) + ["device/kernels.h"],
    deps = [":engine_headers"],
)

cuda_library(
    name = "kernels",
    srcs = ["device/kernels.cu"],
    deps = [":device_sources"],
)

# Whoever links this chooses what stands behind it: `:kernels` and NVIDIA's libraries, or the simulated GPU.
engine_library(
    name = "device",
    srcs = [
        "api.h",
        "batch_norm.cc",
        "conv.cc",
        "cudnn_descriptor.cc",
        "cudnn_descriptor.h",
        "device.cc",
        "elementwise.cc",
        "elementwise_source.cc",
        "elementwise_source.h",
        "launch.cc",
        "launch.h",
        "matmul.cc",
        "movement.cc",
        "ops.h",
        "pool.cc",
        "reduce.cc",
        "stream.cc",
        "stream.h",
        "upsample.cc",
    ],
    hdrs = ["device.h"],
    deps = [
        ":device_sources",
        "@cuda//:headers",
        "@env//:absl",
    ],
)
