load("//tools/bazel:rules.bzl", "engine_library")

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
    ],
    deps = [
        "//core:tensor",
        "@env//:json",
    ],
)
