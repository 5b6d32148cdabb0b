load("//tools/bazel:rules.bzl", "engine_library", "proto_cc_library", "proto_with_comments")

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

proto_with_comments(
    name = "job_descriptor",
    src = "job.proto",
    out = "job_descriptor.inc",
)

engine_library(
    name = "json_schema",
    srcs = [
        "job_descriptor.inc",
        "json_schema.cc",
    ],
    hdrs = ["json_schema.h"],
    implementation_deps = [
        ":job_file",
        "@env//:glog",
        "@env//:json",
    ],
)
