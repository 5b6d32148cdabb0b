load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "cpu",
    srcs = glob(["*.cc"]) + glob(
        ["*.h"],
        exclude = [
            "device.h",
            "host.h",
            "isa.h",
        ],
    ),
    hdrs = [
        "device.h",
        "host.h",
        "isa.h",
    ],
    copts = ["-fopenmp"],
    linkopts = ["-fopenmp"],
    visibility = [
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = [
        "//core",
        "//kernels:shared",
        "//kernels/cpu/vector:avx2",
        "//kernels/cpu/vector:avx512",
        "//kernels/cpu/vector:baseline",
        "//kernels/cpu/vector:loops",
        "@env//:onednn",
    ],
)
