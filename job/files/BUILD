load("//tools/bazel:rules.bzl", "engine_library", "proto_cc_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

engine_library(
    name = "files",
    srcs = [
        "file_system.cc",
        "safetensors.cc",
    ],
    hdrs = [
        "file_system.h",
        "safetensors.h",
        "safetensors_file.h",
        "stored_shape.h",
    ],
    deps = [
        "//core:tensor",
        "@env//:json",
    ],
)

proto_cc_library(
    name = "job_proto",
    srcs = ["job.proto"],
)

engine_library(
    name = "scalars",
    srcs = ["scalars.cc"],
    hdrs = ["scalars.h"],
    deps = ["@env//:absl"],
)

engine_library(
    name = "job_file",
    srcs = [
        "job_file.cc",
        "schema.cc",
        "yaml_tree.cc",
    ],
    hdrs = [
        "job_file.h",
        "schema.h",
        "yaml_tree.h",
    ],
    deps = [
        ":files",
        ":job_proto",
        ":scalars",
        "//core:tensor",
        "@env//:glog",
        "@env//:yaml",
    ],
)
