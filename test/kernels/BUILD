load("//tools/bazel:rules.bzl", "engine_test", "headers_only", "if_cuda", "test_library")

headers_only(
    name = "engine_headers",
    deps = [
        "//core/ops",
        "//kernels/shared",
    ],
)

# The table, its reference and its runner. A test links either //core or //:sluice beside it.
test_library(
    name = "op_table",
    srcs = [
        "family.h",
        "op_table.cc",
        "reference.cc",
        "run_case.cc",
    ] + glob(["families/*"]),
    hdrs = [
        "op_table.h",
        "reference.h",
        "run_case.h",
    ],
    optimized = True,
    visibility = ["//test:__subpackages__"],
    deps = [
        ":engine_headers",
        "@env//:absl",
    ],
)

engine_test(
    name = "kernels_test",
    timeout = "long",  # Under ASan.
    srcs = [
        "attention_test.cc",
        "cpu_devices.h",
        "cpu_test.cc",
        "op_table_test.cc",
        "shared_test.cc",
    ],
    tags = ["asan_parts"],
    deps = [
        ":op_table",
        "//kernels/cpu",
        "//kernels/cpu/vector:sixteen_lanes",
        "//kernels/shared",
        "@env//:gtest_main",
    ],
)

test_library(
    name = "library_cases",
    srcs = [
        "library_cases.cc",
        "local_draws.cc",
        "neighbour_cases.cc",
    ],
    hdrs = ["library_cases.h"],
    visibility = ["//test/gpu_sim:__pkg__"],
    deps = [":op_table"],
)

test_library(
    name = "gpu_cases",
    srcs = ["cuda_test.cc"],
    visibility = ["//test/gpu_sim:__pkg__"],
    deps = [
        ":library_cases",
        "//:sluice",
        "//test/gpu_sim:forwarding",
        "@env//:gtest_main",
    ],
)

cc_test(
    name = "cuda_test",
    data = if_cuda(["//job/cuda:libsluice_cuda.so"]),
    deps = [":gpu_cases"],
)

engine_test(
    name = "machine_code_test",
    srcs = ["machine_code_test.cc"],
    # do not sort: the linker drops a shared library that nothing before it needs.
    deps = [
        "//kernels/cuda",
        "//kernels/cuda/cutlass",
        "//kernels/cuda/device",
        "//kernels/cuda:target",
        "//core/ops",
        "@cuda//:cublas",
        "@cuda//:cudnn",
        "@cuda//:nvrtc",
        "@env//:gtest_main",
    ],
)
