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
    implementation_deps = [
        "//core",
        "//kernels:shared",
        "//kernels/cpu/vector:avx2",
        "//kernels/cpu/vector:avx512",
        "//kernels/cpu/vector:baseline",
        "@env//:onednn",
    ],
    linkopts = ["-fopenmp"],
    openmp = True,
    visibility = [
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = [
        "//core:backend",
        "//kernels/cpu/vector:loops",
    ],
)
