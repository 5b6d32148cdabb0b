load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

engine_library(
    name = "decoder",
    srcs = glob(["formats/*"]),
    hdrs = [
        "decoder.h",
        "image.h",
    ],
    deps = [
        "//core:tensor",
        "@env//:jpeg",
        "@env//:png",
        "@env//:webp",
    ],
)

engine_library(
    name = "image",
    srcs = glob(["transforms/*.cc"]),
    hdrs = ["recipe.h"] + glob(["transforms/*.h"]),
    deps = [
        ":decoder",
        "//core:tensor",
        "//kernels/cpu",
    ],
)
