# The CUDA back end.

load("//tools/bazel:rules.bzl", "engine_library", "headers_only")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

# The plug-in gets the engine's code from libsluice.so.
headers_only(
    name = "engine_headers",
    visibility = [":__subpackages__"],
    deps = [
        ":target",
        "//core/ops",
        "//kernels/cuda/device:geometry",
        "//kernels/shared",
    ],
)

# The part that is in libsluice.so, and needs no toolkit.
engine_library(
    name = "target",
    srcs = [
        "attention_sizes.cc",
        "chain_formula.cc",
        "conv_sizes.cc",
        "head_sizes.cc",
        "leaders.cc",
        "product_sizes.cc",
        "switches.cc",
        "target.cc",
        "tensor_cores.cc",
        "tiling.cc",
    ],
    hdrs = [
        "attention_sizes.h",
        "chain_formula.h",
        "conv_sizes.h",
        "head_sizes.h",
        "leaders.h",
        "place.h",
        "product_sizes.h",
        "switches.h",
        "target.h",
        "tensor_cores.h",
        "tiling.h",
    ],
    implementation_deps = [
        "//core/base",
        "//kernels/cuda/cutlass:interface",
    ],
    deps = [
        "//core/backend",
        "//core/ops",
        "//kernels/cuda/device:geometry",
        "//kernels/shared",
    ],
)

# Whoever links this chooses what stands behind it: //kernels/cuda/device and NVIDIA's libraries, or the simulated GPU.
engine_library(
    name = "cuda",
    srcs = ["device.cc"],
    hdrs = ["device.h"],
    deps = [
        ":engine_headers",
        "//kernels/cuda/libraries",
        "//kernels/cuda/ops",
        "//kernels/cuda/runtime",
    ],
)
