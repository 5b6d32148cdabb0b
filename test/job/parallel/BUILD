cc_library(
    name = "jobs",
    testonly = True,
    srcs = ["jobs.cc"],
    hdrs = ["jobs.h"],
    data = ["//test/job/onnx:exports/recipe.onnx"],
    visibility = ["//test:__subpackages__"],
    deps = ["//test/job/api:support"],
)

cc_library(
    name = "cases",
    testonly = True,
    srcs = glob(["*_test.cc"]),
    deps = [
        ":jobs",
        "@env//:gtest_main",
    ],
    alwayslink = True,
)

# These reach every kind of collective. All cases would take minutes under a sanitizer.
MIXED = "Modes.Gpt2*/All:Modes.Onnx*/All:Pins.*:Layouts.Weights*"

cc_test(
    name = "mixed_test",
    args = ["--gtest_filter=" + MIXED],
    tags = [
        "asan",
        "tsan",
    ],
    deps = [":cases"],
)

cc_test(
    name = "parallel_test",
    args = ["--gtest_filter=-" + MIXED],
    deps = [":cases"],
)
