load("//tools/bazel:rules.bzl", "engine_test", "if_cuda")

engine_test(
    name = "pytorch_test",
    srcs = ["pytorch_test.cc"],
    data = ["expected.safetensors"] + if_cuda(["//job/cuda:libsluice_cuda.so"]),
    deps = [
        "//test/job/api:support",
        "@env//:gtest_main",
    ],
)
