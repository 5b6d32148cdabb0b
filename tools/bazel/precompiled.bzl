"""Precompiles the common headers for each set of flags, since GCC can use them with no other."""

load(":sanitizers.bzl", "SANITIZERS")

_KINDS = {"engine": [], "openmp": ["-fopenmp"], "test": ["-O0"]}

def flags_of(kind, sanitizer):
    return (["-O1"] + SANITIZERS[sanitizer] if sanitizer else []) + _KINDS[kind]

def precompiled_label(kind, sanitizer):
    return Label(":%s_%s" % (kind, sanitizer or "plain"))

def _precompiled_headers_impl(ctx):
    toolchain = ctx.toolchains["@bazel_tools//tools/cpp:toolchain_type"].cc
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)
    libraries = cc_common.merge_compilation_contexts(
        compilation_contexts = [dep[CcInfo].compilation_context for dep in ctx.attr.deps],
    )

    # GCC takes X.gch in place of X only from the same folder.
    header = ctx.actions.declare_file(ctx.label.name + ".inc")
    ctx.actions.symlink(output = header, target_file = ctx.file.header)
    compiled = ctx.actions.declare_file(header.basename + ".gch")
    variables = cc_common.create_compile_variables(
        cc_toolchain = toolchain,
        feature_configuration = features,
        source_file = header.path,
        output_file = compiled.path,
        system_include_directories = libraries.system_includes,
        quote_include_directories = libraries.quote_includes,
        use_pic = True,
        user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts + ctx.attr.copts,
    )
    ctx.actions.run(
        executable = cc_common.get_tool_for_action(feature_configuration = features, action_name = "c++-compile"),
        arguments = ["-x", "c++-header"] + cc_common.get_memory_inefficient_command_line(
            feature_configuration = features,
            action_name = "c++-compile",
            variables = variables,
        ),
        inputs = depset([header], transitive = [libraries.headers, toolchain.all_files]),
        outputs = [compiled],
        mnemonic = "Precompile",
    )
    own = cc_common.create_compilation_context(headers = depset([header, compiled]))
    return [CcInfo(compilation_context = cc_common.merge_compilation_contexts(compilation_contexts = [own, libraries]))]

# A target that depends on it, has the same `copts`, and passes `-include <package>/<name>.inc` uses it.
_precompiled_headers = rule(
    implementation = _precompiled_headers_impl,
    attrs = {
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "header": attr.label(allow_single_file = True),
    },
    fragments = ["cpp"],
    toolchains = ["@bazel_tools//tools/cpp:toolchain_type"],
)

def precompile_all(name):
    """Defines the targets of `precompiled_label`, and `name` for the header that all of them hold."""
    native.cc_library(name = name, textual_hdrs = ["common_headers.h"], deps = ["@env//:absl"])
    for kind, sanitizer in [(kind, sanitizer) for kind in _KINDS for sanitizer in [None] + SANITIZERS.keys()]:
        _precompiled_headers(
            name = precompiled_label(kind, sanitizer).name,
            header = "test_headers.h" if kind == "test" else "common_headers.h",
            copts = flags_of(kind, sanitizer),
            deps = [name] + (["@env//:gtest"] if kind == "test" else []),
            tags = ["manual"],
            visibility = ["//visibility:public"],
        )
