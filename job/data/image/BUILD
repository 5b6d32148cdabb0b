# Decoding and transforming images.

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
        "mask.h",
        "recipe.h",
    ],
    implementation_deps = [
        "//core/backend:types",
        "//job/files",
        "//job/io",
        "@env//:gif",
        "@env//:jpeg",
        "@env//:png",
        "@env//:webp",
    ],
    deps = [
        "//core:tensor",
        "//core/base",
    ],
)

# Without fused multiply-adds, so that both give the same bits.
[
    engine_library(
        name = "loops_" + isa,
        srcs = [
            "image.h",
            "transforms/vector/loops.cc",
        ],
        hdrs = ["transforms/vector/loops.h"],
        copts = flags + [
            "-O3",
            "-ffp-contract=off",
            "-DSLUICE_ISA=" + isa,
        ],
        precompiled = False,
        visibility = ["//visibility:private"],
    )
    for isa, flags in [
        ("baseline", []),
        (
            "avx2",
            ["-mavx2"],
        ),
    ]
]

engine_library(
    name = "image",
    srcs = glob(["transforms/*.cc"]),
    hdrs = ["mixing.h"] + glob(["transforms/*.h"]),
    implementation_deps = ["//kernels/cpu/runtime"],
    deps = [
        ":decoder",
        ":loops_avx2",
        ":loops_baseline",
        "//core:tensor",
        "//kernels/shared",
    ],
)
