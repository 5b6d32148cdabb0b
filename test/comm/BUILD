load("//tools/bazel:rules.bzl", "engine_test", "test_library")

test_library(
    name = "child_process",
    srcs = ["child_process.cc"],
    hdrs = ["child_process.h"],
    visibility = ["//test:__subpackages__"],
    deps = ["@env//:gtest"],
)

test_library(
    name = "mesh_cases",
    srcs = ["mesh_cases.cc"],
    hdrs = ["mesh_cases.h"],
    visibility = ["//test:__subpackages__"],
    deps = [
        "//core/backend",
        "@env//:gtest",
    ],
)

engine_test(
    name = "comm_test",
    size = "medium",
    srcs = [
        "communicator_test.cc",
        "joining_test.cc",
        "peers_test.cc",
        "ranks.cc",
        "ranks.h",
    ],
    tags = ["tsan_parts"],
    deps = [
        ":child_process",
        ":mesh_cases",
        "//comm/cpu",
        "@env//:gtest_main",
    ],
)
