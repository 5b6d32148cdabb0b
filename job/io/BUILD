# Reading and writing files.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//job:__subpackages__",
    "//test:__subpackages__",
])

engine_library(
    name = "io",
    srcs = [
        "file_system.cc",
        "mapped_pages.cc",
        "safetensors.cc",
    ],
    hdrs = [
        "file_system.h",
        "mapped_pages.h",
        "safetensors_file.h",
        "stored_shape.h",
    ],
    implementation_deps = [
        "//core/backend:types",
        "@env//:json",
    ],
    deps = [
        "//core:tensor",
        "//core/base",
        "//job/files",
    ],
)
