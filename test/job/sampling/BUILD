load("//tools/bazel:rules.bzl", "engine_test", "if_cuda")

engine_test(
    name = "sampling_test",
    srcs = glob(["*_test.cc"]),
    data = ["expected.safetensors"] + if_cuda(["//job/cuda:libsluice_cuda.so"]),
    deps = [
        "//test/job/api:support",
        "@env//:gtest_main",
    ],
)
