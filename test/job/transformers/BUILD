cc_test(
    name = "transformers_test",
    srcs = glob(["*_test.cc"]),
    tags = ["asan"],
    deps = [
        "//test/job/api:support",
        "//test/job/files:scratch",
        "@env//:gtest_main",
    ],
)
