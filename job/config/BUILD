# Job files: their schema, and reading them.

load("//tools/bazel:rules.bzl", "engine_library", "proto_cc_library", "proto_with_comments")

package(default_visibility = [
    "//job:__pkg__",
    "//job/data/sources:__pkg__",
    "//job/setup:__pkg__",
    "//job/train:__pkg__",
    "//test:__subpackages__",
    "//tools:__subpackages__",
])

proto_cc_library(
    name = "job_proto",
    srcs = ["job.proto"],
    visibility = [
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
)

proto_with_comments(
    name = "job_descriptor",
    src = "job.proto",
    out = "job_descriptor.inc",
)

engine_library(
    name = "scalars",
    srcs = ["scalars.cc"],
    hdrs = ["scalars.h"],
    implementation_deps = ["@env//:absl"],
)

engine_library(
    name = "config",
    srcs = [
        "binding.cc",
        "job_file.cc",
        "job_text.cc",
        "schema.cc",
        "yaml_tree.cc",
    ],
    hdrs = [
        "binding.h",
        "job_file.h",
        "schema.h",
        "yaml_tree.h",
    ],
    implementation_deps = [
        ":scalars",
        "//core:tensor",
        "//core/base",
        "//job/io",
        "@env//:glog",
        "@env//:yaml",
    ],
    deps = [
        ":job_proto",
        "@env//:pfr",
    ],
)

engine_library(
    name = "json_schema",
    srcs = [
        "job_descriptor.inc",
        "json_schema.cc",
    ],
    hdrs = ["json_schema.h"],
    implementation_deps = [
        ":config",
        "@env//:absl",
        "@env//:glog",
        "@env//:json",
        "@env//:protobuf",
    ],
)
