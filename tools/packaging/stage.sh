# shellcheck shell=bash
# Lays out the package that `./sluice install` and tools/package deliver. Sourced after common.sh.
# shellcheck source=bundle.sh
source "${root:?}/tools/packaging/bundle.sh"

version=$(sed -n 's/^inline constexpr char kVersion\[\] = "\(.*\)";$/\1/p' "$root/tools/cli/version.h")
[[ $version =~ ^[0-9]+\.[0-9]+\.[0-9]+$ ]] || die "tools/cli/version.h has no kVersion of the form 1.2.3"
# Lists the package's files, so that they can be replaced or removed.
manifest=share/sluice/files

# All of Abseil, since a program may use any of the headers. It lies outside include/, where it would get in the
# way of another Abseil.
stage_abseil() {
  local private=$1/lib/sluice mutex=$1/lib/sluice/include/absl/synchronization/mutex.h
  mkdir "$private/include"
  # Bazel's copy has the same layouts with and without a sanitizer.
  cp -rL "$(tools/bazelw info output_base 2>/dev/null </dev/null)/external/env/absl_include/absl" "$private/include"
  # The library lacks the Mutex::Dtor that a program without NDEBUG would call.
  sed -i 's/^#if defined(NDEBUG) && \(!defined(ABSL_HAVE_THREAD_SANITIZER)\)/#if \1/' "$mutex"
  # So one folder on the include path is enough, and nothing else in a shared prefix gets on it.
  ln -s ../../../include/sluice "$private/include/sluice"
  # A linker script, which stands for the libraries that the program turns out to use.
  (cd "$private" && echo "INPUT(AS_NEEDED(" libsluice_absl_* "))" >libsluice_abseil.so)
}

stage_build_files() {
  local file
  mkdir -p "$1/lib/cmake/Sluice" "$1/lib/pkgconfig"
  for file in cmake/Sluice/SluiceConfig{,Version}.cmake pkgconfig/sluice.pc; do
    sed "s/@VERSION@/$version/" "tools/packaging/${file##*/}" >"$1/lib/$file"
  done
}

# share/sluice has a checkout's layout, which the manual's links and the scripts that fetch data rely on.
stage_manual_and_examples() {
  local share=$1/share/sluice
  mkdir -p "$share"
  cp -r --parents CHANGELOG.md LICENSE README.md docs tools/setup/{common.sh,fashion_mnist,hub_model,stamps} "$share"
  find examples -maxdepth 2 -type f ! -path 'examples/data/*' ! -name BUILD -exec cp --parents -t "$share" {} +
  echo "Fashion-MNIST, by Zalando Research: MIT" >>"$share/licenses/README"
  install -D -m 644 tools/packaging/fashion_mnist_license.txt "$share/licenses/fashion-mnist/LICENSE"
  if tools/setup/fashion_mnist; then
    cp --parents examples/data/fashion-mnist/*.gz "$share"
  else
    say "the package goes without Fashion-MNIST; its share/sluice/tools/setup/fashion_mnist fetches that later"
  fi
}

# conda_field RECORD KEY
conda_field() { sed -n "s/^ \{1,4\}\"$2\": \"\(.*\)\",\?$/\1/p" "$1"; }

# Of each conda package that a bundled library came from, and of those that are only headers.
stage_licences() {
  local folder=$1/share/sluice/licenses record name texts headers=
  mkdir -p "$folder"
  if [[ -e $1/lib/libsluice_cuda.so ]]; then headers=$(tools/setup/cuda_headers); fi
  while read -r record; do
    name=$(conda_field "$record" name)
    texts=$(conda_field "$record" extracted_package_dir)/info/licenses
    [[ $name == libstdcxx || $name == libgomp ]] && texts=$env/share/licenses/libstdc++
    [[ -d $texts ]] || die "the licence of $name is not in $texts; delete $env to have it installed again"
    cp -rL "$texts" "$folder/$name"
    echo "$name $(conda_field "$record" version), as built by conda-forge: $(conda_field "$record" license)"
  done < <(
    cd "$env/lib" || exit
    # shellcheck disable=SC2062  # The patterns come from the pipe.
    realpath --relative-to=.. "${bundled[@]}" | sed 's/.*/"&"/' | grep -lF --file=- -- ../conda-meta/*.json |
      xargs realpath
    ls "$env"/conda-meta/{dlpack,libboost-headers,nlohmann_json}-*.json ${headers:+"$headers"/conda-meta/cutlass-*.json}
  ) >"$folder/README"
  if [[ -n $headers ]]; then
    echo "NVIDIA's CUDA runtime, linked into libsluice_cuda.so: the CUDA Toolkit's licence agreement" >>"$folder/README"
    cp -r "$headers"/lib/python3.12/site-packages/nvidia_cudnn_frontend-*.dist-info/licenses "$folder/cudnn-frontend"
    echo "NVIDIA's cudnn-frontend, compiled into libsluice_cuda.so: Apache-2.0 AND MIT" >>"$folder/README"
  fi
}

# Fills `staged` with the command, the libraries and their licences.
stage_engine() {
  local libraries=(//:libsluice.so) missing abseil
  cd "$root" || return
  umask 022
  missing=$(missing_from_cuda_toolkit)
  if [[ -z $missing ]]; then
    libraries+=(//job/cuda:libsluice_cuda.so)
  else
    say "the package will not run on GPUs, since there is no $missing; CUDA_HOME names the toolkit"
  fi
  say "building (the first time takes some minutes)"
  build //tools/cli:sluice "${libraries[@]}"
  copy_outputs "$staged/bin" //tools/cli:sluice
  copy_outputs "$staged/lib" "${libraries[@]}"
  abseil=("$env"/lib/libabsl_*.so.*)
  bundle "$staged" "${abseil[@]##*/}"
  stage_licences "$staged"
}

# Sets `staged` to a folder with the whole package, which lasts until the script ends.
stage() {
  staged=$(mktemp -d)
  trap 'rm -rf "$staged"' EXIT
  stage_engine
  tools/packaging/headers "$staged/include"
  cp job/c.h "$staged/include/sluice"
  stage_abseil "$staged"
  # For c.h, and for a program that looks inside the structures that sluice.h only names.
  cp -rL "$env/include/dlpack" "$staged/lib/sluice/include"
  stage_build_files "$staged"
  stage_manual_and_examples "$staged"
  touch "$staged/$manifest"
  find "$staged" ! -type d -printf '%P\n' | LC_ALL=C sort >"$staged/$manifest"
  chmod -R u+w,go-w,a+rX "$staged"
}

# pack TAR FLAG...: the files without their folders, so that unpacking leaves the modes of a shared prefix alone.
pack() { tar -C "$staged" --create --owner=0 --group=0 --numeric-owner "$@" --files-from "$staged/$manifest"; }
