sh_test(
    name = "hosts_test",
    size = "medium",
    srcs = ["hosts_test.sh"],
    data = ["//tools/cli:sluice"],
)
