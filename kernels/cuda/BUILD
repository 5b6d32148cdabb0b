load("//tools/bazel:rules.bzl", "cuda_library", "engine_library", "headers_only")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

# The part that is in libsluice.so, and needs no toolkit.
engine_library(
    name = "target",
    srcs = [
        "conv_sizes.cc",
        "switches.cc",
        "target.cc",
        "tiling.cc",
    ],
    hdrs = [
        "conv_sizes.h",
        "device/geometry.h",
        "switches.h",
        "target.h",
        "tiling.h",
    ],
    deps = [
        "//core",
        "//core:backend",
        "//kernels:shared",
    ],
)

# The plug-in gets the engine's code from libsluice.so.
headers_only(
    name = "engine_headers",
    deps = [":target"],
)

headers_only(
    name = "op_headers",
    deps = ["//core"],
)

cc_library(
    name = "device_sources",
    textual_hdrs = glob(["device/*"]),
    deps = [":engine_headers"],
)

cuda_library(
    name = "kernels",
    srcs = ["device/kernels.cu"],
    deps = [":device_sources"],
)

IN_THE_ENGINE = [
    "conv_sizes.*",
    "switches.*",
    "target.*",
    "tiling.*",
]

# Whoever links this chooses what stands behind it: `:kernels` and NVIDIA's libraries, or the simulated GPU.
engine_library(
    name = "device",
    srcs = glob(
        ["*.cc"],
        exclude = IN_THE_ENGINE,
    ),
    hdrs = glob(
        ["*.h"],
        exclude = IN_THE_ENGINE,
    ),
    deps = [
        ":device_sources",
        ":op_headers",
        "//core:cache_folder",
        "@cuda//:headers",
        "@env//:absl",
    ],
)
