# Saving and restoring variables, on any layout.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__pkg__",
    "//job/compile:__pkg__",
    "//job/runner:__pkg__",
    "//job/setup:__pkg__",
    "//job/train:__pkg__",
    "//test:__subpackages__",
])

engine_library(
    name = "manifest",
    srcs = [
        "manifest.cc",
        "region.cc",
    ],
    hdrs = ["manifest.h"],
    implementation_deps = ["//job/io"],
    deps = [
        "//core/backend:types",
        "//core/base",
    ],
)

engine_library(
    name = "checkpoint",
    srcs = [
        "archive.cc",
        "mapped_weights.cc",
        "reader.cc",
        "restore.cc",
        "saver.cc",
        "soundness.cc",
    ],
    hdrs = [
        "archive.h",
        "mapped_weights.h",
        "reader.h",
        "restore.h",
        "saver.h",
        "soundness.h",
    ],
    implementation_deps = [
        "//comm/control:peer_watch",
        "//core/base",
        "//job/ranks",
        "@env//:glog",
    ],
    deps = [
        ":manifest",
        "//actor",
        "//core:tensor",
        "//job:api",
        "//job/compile",
        "//job/io",
    ],
)
