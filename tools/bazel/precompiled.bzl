"""Precompiles common_headers.h with the flags of the current configuration."""

def _precompiled_headers_impl(ctx):
    toolchain = ctx.toolchains["@bazel_tools//tools/cpp:toolchain_type"].cc
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)
    absl = ctx.attr._absl[CcInfo].compilation_context

    # GCC takes X.gch in place of X only from the same folder.
    header = ctx.actions.declare_file(ctx.label.name + ".inc")
    ctx.actions.symlink(output = header, target_file = ctx.file._source)
    compiled = ctx.actions.declare_file(header.basename + ".gch")
    variables = cc_common.create_compile_variables(
        cc_toolchain = toolchain,
        feature_configuration = features,
        source_file = header.path,
        output_file = compiled.path,
        system_include_directories = absl.system_includes,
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
        inputs = depset([header], transitive = [absl.headers, toolchain.all_files]),
        outputs = [compiled],
        mnemonic = "Precompile",
    )
    own = cc_common.create_compilation_context(headers = depset([header, compiled]))
    return [CcInfo(compilation_context = cc_common.merge_compilation_contexts(compilation_contexts = [own, absl]))]

# A target that depends on it, has the same `copts`, and passes `-include <package>/<name>.inc` uses it.
precompiled_headers = rule(
    implementation = _precompiled_headers_impl,
    attrs = {
        "copts": attr.string_list(),
        "_absl": attr.label(default = "@env//:absl"),
        "_source": attr.label(default = "//tools/bazel:common_headers.h", allow_single_file = True),
    },
    fragments = ["cpp"],
    toolchains = ["@bazel_tools//tools/cpp:toolchain_type"],
)
