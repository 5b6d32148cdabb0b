# How ranks find each other, and the messages by which they agree.

load("//tools/bazel:rules.bzl", "engine_library")

package(default_visibility = [
    "//comm:__subpackages__",
    "//job:__subpackages__",
    "//test:__subpackages__",
    "//tools:__subpackages__",
])

engine_library(
    name = "frame",
    srcs = ["frame.cc"],
    hdrs = ["frame.h"],
    implementation_deps = ["//core/base"],
    deps = ["@env//:absl"],
)

engine_library(
    name = "launch_variables",
    hdrs = ["launch_variables.h"],
)

engine_library(
    name = "peer_watch",
    hdrs = ["peer_watch.h"],
    deps = [
        "//core/backend",
        "//core/base",
    ],
)

engine_library(
    name = "control",
    srcs = [
        "address.cc",
        "address.h",
        "broadcast_peers.cc",
        "connection.cc",
        "connection.h",
        "descriptor.cc",
        "rank_environment.cc",
        "rendezvous.cc",
        "rendezvous.h",
        "tcp_peers.cc",
    ],
    hdrs = [
        "broadcast_peers.h",
        "descriptor.h",
        "peers.h",
    ],
    implementation_deps = [
        ":launch_variables",
        "//core/backend:types",
        "//core/base",
        "@env//:crypto",
        "@env//:glog",
    ],
    deps = [
        ":frame",
        ":peer_watch",
        "//core/backend",
    ],
)
