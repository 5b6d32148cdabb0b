# shellcheck shell=bash
# Sourced by the set-up scripts. Nothing here needs root, and all chatter goes to stderr.

root=$(dirname "$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")")
cache=$(readlink -m "${SLUICE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/sluice}")

say() { echo "sluice: $*" >&2; }

die() {
  say "$@"
  exit 1
}

# For wrong arguments, with the command's own exit status.
refuse() {
  say "$@"
  exit 2
}

# locked NAME COMMAND...: runs the command while no other process runs one under that name.
locked() {
  mkdir -p "$cache" || die "cannot create $cache; set SLUICE_CACHE to a folder that you can write"
  (
    flock 9
    # Bazel's server would otherwise inherit the lock and keep it.
    "${@:2}" 9>&-
  ) 9>"$cache/$1.lock"
}

# download URL FILE
download() {
  if command -v curl >/dev/null; then
    curl --fail --silent --show-error --location --retry 2 --connect-timeout 20 --speed-time 60 -o "$2" "$1"
  elif command -v wget >/dev/null; then
    wget --quiet --tries 3 --timeout 60 -O "$2" "$1"
  else
    die "cannot download $1: install curl or wget"
  fi
}

# unpack_debian_package NAME: into the current folder. If apt has no package lists, or stale ones, it fetches a
# private set.
unpack_debian_package() {
  command -v apt-get >/dev/null || return 1
  local package=$1
  local private=(-o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/apt" -o Debug::NoLocking=1)
  say "fetching Debian's $package"
  mkdir -p lists/partial apt
  {
    apt-get download "$package" ||
      { apt-get "${private[@]}" update || true; apt-get "${private[@]}" download "$package"; }
  } >apt.log 2>&1 </dev/null && dpkg-deb --extract "$package"_*.deb .
}

fetch_example_folder() {
  local destination=$root/examples/data/$1 kept=$cache/$1
  [[ -d $destination ]] && return
  if [[ ! -d $kept ]]; then
    scratch=$(mktemp -d "$kept.XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch" || return
    mkdir result
    "$2" "$scratch/result"
    mv result "$kept"
  fi
  rm -rf "$destination.part"
  mkdir -p "$root/examples/data"
  cp -r "$kept" "$destination.part"
  mv "$destination.part" "$destination"
}

# provide_example_folder NAME FETCH: makes examples/data/NAME, which appears only once it is whole. Unless the
# cache has it, FETCH runs in a scratch folder and fills the folder that it is given.
provide_example_folder() {
  [[ -d $root/examples/data/$1 ]] || locked data fetch_example_folder "$@"
}

install_micromamba() {
  local url=${SLUICE_MICROMAMBA_RELEASES:-https://github.com/mamba-org/micromamba-releases/releases/download}
  url+=/$1/micromamba-linux-64
  say "downloading $url"
  if ! download "$url" "$2.part" || ! download "$url.sha256" "$2.sha256"; then
    die "cannot download micromamba; install it yourself and put it on PATH"
  fi
  [[ $(sha256sum <"$2.part" | cut -c1-64) == "$(cut -c1-64 "$2.sha256")" ]] ||
    die "$url does not match its published checksum"
  chmod +x "$2.part"
  mv "$2.part" "$2"
}

create_environment() {
  [[ -e $env/ready ]] && return
  [[ $(uname -sm) == "Linux x86_64" ]] || die "this is $(uname -sm), but Sluice needs Linux on x86_64"
  local release=2.9.0-0 micromamba
  if ! micromamba=$(command -v micromamba); then
    micromamba=$cache/micromamba-$release
    [[ -x $micromamba ]] || install_micromamba "$release" "$micromamba"
  fi
  say "installing ${1#"$root"/} in $env (once)"
  rm -rf "$env" # What an interrupted attempt left.
  "$micromamba" create -q -y -r "$cache/mamba" -p "$env" -f "$1" </dev/null >&2 || die "cannot install $1"
  touch "$env/ready"
}

# use_environment SPEC: sets `env` to the conda environment of that file, which all checkouts share.
use_environment() {
  env=$cache/env-$(sha256sum <"$1" | cut -c1-12)
  [[ -e $env/ready ]] || locked environment create_environment "$1"
}
