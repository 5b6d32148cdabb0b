load("//tools/bazel:rules.bzl", "shared_engine")

# Who may use core/. Each other folder names its own users.
package_group(
    name = "engine",
    packages = ["//..."],
)

# The engine: libsluice.so, and `:sluice` for programs that link it.
shared_engine(
    name = "sluice",
    visibility = ["//visibility:public"],
    deps = ["//job"],
)
