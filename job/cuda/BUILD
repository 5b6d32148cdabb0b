# The CUDA plug-in, and its loader.

load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "loader",
    srcs = ["loader.cc"],
    hdrs = ["loader.h"],
    visibility = [
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = [
        "//core/backend",
        "//core/base",
    ],
)

cc_binary(
    name = "libsluice_cuda.so",
    srcs = ["plugin.cc"],
    additional_linker_inputs = ["plugin.lds"],
    linkopts = [
        "-Wl,-soname,libsluice_cuda.so",
        "-Wl,-z,defs",
        "-Wl,--version-script=$(location plugin.lds)",
    ],
    linkshared = True,
    visibility = ["//visibility:public"],
    # do not sort: the linker drops a shared library that nothing before it needs.
    deps = [
        "//comm/nccl:communicator",
        "//kernels/cuda",
        "//kernels/cuda/cutlass",
        "//kernels/cuda/device",
        "//:sluice",
        "@cuda//:cublas",
        "@cuda//:cudnn",
        "@cuda//:nccl",
        "@cuda//:nvrtc",
        "@env//:glog",
    ],
)
