# The sluice command.

load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "arguments",
    srcs = ["arguments.cc"],
    hdrs = [
        "arguments.h",
        "version.h",
    ],
    visibility = ["//test/cli:__pkg__"],
    deps = [
        "//:sluice",
        "//comm/control:launch_variables",
        "//tools/cli/commands",
        "//tools/launch",
    ],
)

cc_binary(
    name = "sluice",
    srcs = [
        "main.cc",
        "rank.cc",
        "rank.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        ":arguments",
        "//:sluice",
        "//comm/control:launch_variables",
        "//tools/launch",
        "@env//:glog",
    ],
)
