sh_test(
    name = "scripts_test",
    size = "small",
    srcs = ["scripts_test.sh"],
    data = ["//tools:scripts"],
)
