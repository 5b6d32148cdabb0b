cc_library(
    name = "child_process",
    testonly = True,
    srcs = ["child_process.cc"],
    hdrs = ["child_process.h"],
    visibility = ["//test:__subpackages__"],
    deps = ["@env//:gtest"],
)

cc_library(
    name = "mesh_cases",
    testonly = True,
    srcs = ["mesh_cases.cc"],
    hdrs = ["mesh_cases.h"],
    visibility = ["//test:__subpackages__"],
    deps = [
        "//core:backend",
        "@env//:gtest",
    ],
)

cc_test(
    name = "comm_test",
    size = "medium",
    srcs = [
        "communicator_test.cc",
        "joining_test.cc",
        "peers_test.cc",
        "ranks.cc",
        "ranks.h",
    ],
    tags = ["tsan"],
    deps = [
        ":child_process",
        ":mesh_cases",
        "//comm",
        "@env//:gtest_main",
    ],
)
