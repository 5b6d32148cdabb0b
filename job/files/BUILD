# The public header for weights in files. Its code is in //job/io.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/io:__pkg__",
    "//job/train:__pkg__",
    "//test:__subpackages__",
    "//tools:__subpackages__",
])

engine_library(
    name = "files",
    hdrs = ["safetensors.h"],
    deps = ["//core:tensor"],
)
