load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//actor:__subpackages__",
    "//comm:__subpackages__",
    "//job:__subpackages__",
    "//test:__subpackages__",
    "//tools:__subpackages__",
])

engine_library(
    name = "frame",
    srcs = ["frame.cc"],
    hdrs = ["frame.h"],
    deps = ["//core:backend"],
)

engine_library(
    name = "launch_variables",
    hdrs = ["launch_variables.h"],
)

engine_library(
    name = "peer_watch",
    hdrs = ["peer_watch.h"],
    deps = ["//core:backend"],
)

engine_library(
    name = "comm",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "cpu_communicators.h",
            "frame.*",
            "launch_variables.h",
            "peer_watch.h",
            "peers.h",
        ],
    ),
    hdrs = [
        "cpu_communicators.h",
        "peers.h",
    ],
    implementation_deps = [
        ":launch_variables",
        "@env//:crypto",
        "@env//:glog",
        # For its headers: libucc is opened at run time, and the linker drops it as unused.
        "@env//:ucc",
    ],
    deps = [
        ":frame",
        ":peer_watch",
        "//core:backend",
    ],
)
