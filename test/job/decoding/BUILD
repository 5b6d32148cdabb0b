cc_library(
    name = "samples",
    testonly = True,
    srcs = ["samples.cc"],
    hdrs = ["samples.h"],
    data = ["expected.safetensors"],
    visibility = ["//test:__subpackages__"],
    deps = ["//job/files"],
)

cc_test(
    name = "decoding_test",
    size = "small",
    srcs = ["decoding_test.cc"],
    tags = ["asan"],
    deps = [
        ":samples",
        "//job/image:decoder",
        "@env//:gtest_main",
    ],
)
