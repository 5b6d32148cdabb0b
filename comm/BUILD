load("//tools/bazel:rules.bzl", "engine_library")

engine_library(
    name = "comm",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "cpu_communicators.h",
            "peers.h",
        ],
    ),
    hdrs = [
        "cpu_communicators.h",
        "peers.h",
    ],
    # For its headers: libucc is opened at run time, and the linker drops it as unused.
    implementation_deps = ["@env//:ucc"],
    visibility = [
        "//comm:__subpackages__",
        "//job:__subpackages__",
        "//test:__subpackages__",
    ],
    deps = ["//core:backend"],
)
