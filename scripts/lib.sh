# shellcheck shell=bash
# What the scripts share: installing, building, and finding a place where KVM works.
# Everything here writes to stderr and leaves stdin alone, since both of the others may belong to a command.

repo=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/cinderbox
# Cargo runs in the checkout, where a relative path would mean something else.
[[ ! ${CARGO_TARGET_DIR:-} ]] || CARGO_TARGET_DIR=$(realpath -m "$CARGO_TARGET_DIR")
binary=${CARGO_TARGET_DIR:-$repo/target}/x86_64-unknown-linux-gnu/release/cinderbox
# Tests make further stores beside this one.
store=$cache/stores/default
# Programs that are unpacked rather than installed.
tools=$cache/tools
PATH=$PATH:$tools
# The scripts choose for themselves where guests run.
unset CINDERBOX_EMULATE
# The program that is to run on the counted clock, if any.
counted=
# How the stores get into that host: --ram for tmpfs, or --ramdisk for ext4.
counted_stores=--ram
# The emulated host that was asked for, if any: its kind of CPU and its kernel.
host_cpu='' host_linux=''

# Each need is PROOF:PACKAGE, where the proof is a command or a file, and the package is Debian's.
build_needs=(
  gcc:gcc /usr/include/stdio.h:libc6-dev curl:curl flock:util-linux
  make:make flex:flex bison:bison bc:bc perl:perl xz:xz-utils /usr/include/gelf.h:libelf-dev
)
# For rustup and Cargo. Other distributions keep the file elsewhere.
! command -v apt-get >/dev/null || build_needs+=(/etc/ssl/certs/ca-certificates.crt:ca-certificates)
debian_keys=/usr/share/keyrings/debian-archive-keyring.gpg:debian-archive-keyring
# Without apt, the default image comes from a registry instead.
image_needs=(mmdebstrap:mmdebstrap "$debian_keys")
((EUID == 0)) || image_needs+=(newuidmap:uidmap fakechroot:fakechroot fakeroot:fakeroot)
# shellcheck disable=SC2034 # For the scripts that run tests.
test_needs=(
  e2fsck:e2fsprogs fsck.erofs:erofs-utils umoci:umoci skopeo:skopeo docker-registry:docker-registry
  htpasswd:apache2-utils openssl:openssl zstd:zstd setpriv:util-linux musl-gcc:musl-tools python3:python3 pgrep:procps
  git:git git-lfs:git-lfs busybox:busybox-static
)
emulator_needs=(
  cpio:cpio depmod:kmod objcopy:binutils zstd:zstd mke2fs:e2fsprogs dpkg-deb:dpkg setpriv:util-linux gcc:gcc
)

say() { echo "$*" >&2; }

die() {
  say "${0##*/}: $*"
  exit 125
}

have() { [[ $1 == /* && -e $1 ]] || PATH=$PATH:/usr/sbin:/sbin command -v "$1" >/dev/null; }

as_root() {
  if ((EUID == 0)); then
    "$@"
  else
    have sudo || die "there is no sudo. As root, run: $*"
    sudo "$@"
  fi </dev/null >&2
}

# Debian's package would start a registry on every interface, now and at each boot. So only its program is taken.
unpack_registry() (
  say "Unpacking docker-registry into $tools..."
  mkdir -p "$tools"
  scratch=$(mktemp -d "$tools/.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" && apt-get download -qq docker-registry >&2 && dpkg-deb --extract ./*.deb . && mv usr/bin/docker-registry "$tools"
)

install_packages() {
  local need missing=() packages=()
  for need; do
    have "${need%:*}" || [[ " ${missing[*]} " == *" ${need#*:} "* ]] || missing+=("${need#*:}")
  done
  ((${#missing[@]})) || return 0
  have apt-get || die "some tools are missing. Install your distribution's equivalents of these Debian packages: ${missing[*]}"
  for need in "${missing[@]}"; do
    [[ $need == docker-registry ]] || packages+=("$need")
  done
  if ((EUID && ${#packages[@]})) && ! have sudo; then
    die "some tools are missing, and there is no sudo. As root, run: apt-get update && apt-get install --no-install-recommends ${packages[*]}"
  fi
  say "Installing ${missing[*]}..."
  # One unreachable third-party source fails the update, though the others may well have been read.
  if ((EUID == 0)) || have sudo; then as_root apt-get update -qq || true; fi
  if ((${#packages[@]} < ${#missing[@]})); then
    unpack_registry || die "apt could not download docker-registry. Resolve its error above and try again."
  fi
  ((${#packages[@]})) || return 0
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends -o DPkg::Lock::Timeout=300 "${packages[@]}" ||
    die "apt could not install ${packages[*]}. Resolve its error above and try again."
}

# A short name for the contents of some files, or of standard input.
# shellcheck disable=SC2120
digest() { cat "$@" | sha256sum | cut -c -16; }

# Has the function $2 fill the folder $1, unless it has done so before.
cached() (
  mkdir -p "${1%/*}"
  exec 9>"$1.lock"
  flock 9
  [[ ! -e $1/.complete ]] || return 0
  rm -rf "$1"
  "$2" "$1" </dev/null >&2 || die "could not fill $1. Resolve the error above and try again."
  touch "$1/.complete"
)

rust_is_recent() { have cargo && [[ $(cargo --version 2>/dev/null) =~ \ 1\.([0-9]+) ]] && ((BASH_REMATCH[1] >= 95)); }

install_rust() {
  rust_is_recent || PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
  ! rust_is_recent || return 0
  say "Installing Rust 1.95 with rustup..."
  # The user's own default toolchain stays as it is.
  export RUSTUP_TOOLCHAIN=1.95
  if have rustup; then
    rustup toolchain install 1.95 >&2
  else
    curl --proto =https -fsS https://sh.rustup.rs | sh -s -- -y --no-modify-path --default-toolchain 1.95 >&2
  fi || die "rustup failed. Install Rust 1.95 or later from https://rustup.rs and try again."
}

cargo_here() { (cd "$repo" && cargo "$@" </dev/null); }

# Prints why guests cannot run directly on this machine, or nothing if they can.
kvm_obstacle() {
  if ! grep -qwE 'vmx|svm' /proc/cpuinfo; then
    echo "This machine has no hardware virtualization"
  elif [[ -d /sys/module/kvm_pvm ]]; then
    echo "This machine's KVM is backed by PVM, which cannot run the guest kernel"
  elif [[ ! -e /dev/kvm ]]; then
    echo "There is no /dev/kvm (load kvm_intel or kvm_amd)"
  elif [[ ! -r /dev/kvm || ! -w /dev/kvm ]]; then
    echo "You may not open /dev/kvm (join the group that owns it)"
  fi
}

# Takes the value of --host.
choose_host() {
  local part words
  IFS=, read -ra words <<<"$1,"
  for part in "${words[@]}"; do
    case $part in
      intel | parallel) [[ ! $host_cpu ]] && host_cpu=$part ;;
      linux-5.10 | linux-6.1 | linux-6.12 | linux-newest) [[ ! $host_linux ]] && host_linux=${part#*-} ;;
      *) false ;;
    esac || die "there is no host '$1'. Give intel or parallel, or linux-5.10, linux-6.1, linux-6.12 or linux-newest, or one of each with a comma."
  done
}

# Adds to the caller's array `needs`.
add_emulator_needs() {
  needs+=("${emulator_needs[@]}")
  if have apt-get; then needs+=("$debian_keys"); else needs+=(qemu-system-x86_64:qemu-system-x86); fi
  # Debian's two BusyBox packages install the same command.
  if ! have busybox || ldd "$(command -v busybox)" &>/dev/null; then needs+=(/nonexistent:busybox-static); fi
}

# Also puts the QEMU of emulator/qemu first on the PATH. Without apt there is only the system's own.
install_emulator() {
  local qemu needs=()
  add_emulator_needs
  install_packages "${needs[@]}"
  have apt-get || return 0
  qemu=$("$repo/emulator/qemu" </dev/null) || die "could not prepare QEMU. Resolve the error above and try again."
  PATH=$qemu:$PATH
}

# Installs what is missing. Sets `emulate` to the reason for emulating, if there is one.
install_needs() {
  local needs=("${build_needs[@]}")
  [[ $(uname -sm) == "Linux x86_64" ]] || die "cinderbox runs only on x86-64 Linux, and this is $(uname -sm)."
  emulate=$(kvm_obstacle)
  [[ ! $counted ]] || emulate="The counted clock was asked for"
  [[ ! $host_cpu$host_linux ]] || emulate="Another host was asked for"
  if have apt-get && [[ ! ${CINDERBOX_DEFAULT_IMAGE:-} ]]; then needs+=("${image_needs[@]}"); fi
  # All at once, for whoever has to ask root for them.
  [[ ! $emulate ]] || add_emulator_needs
  install_packages "${needs[@]}"
  [[ $(gcc -print-file-name=libc.a) == /* ]] || die "the static C library is missing. On Fedora or RHEL: sudo dnf install glibc-static"
  [[ ! $emulate ]] || install_emulator
  # Container images come without package lists, and without them apt does not offer the kernel's source.
  if have apt-get && ! compgen -G '/var/lib/apt/lists/*Release' >/dev/null && ! compgen -G "$cache/kernel-*/vmlinux" >/dev/null; then
    as_root apt-get update -qq || true
  fi
  install_rust
}

# The same, and builds the binary.
set_up() {
  local quiet=(--quiet)
  install_needs
  if [[ -t 2 || ! -e $binary ]]; then quiet=(); fi
  cargo_here build --release --locked "${quiet[@]}" >&2 || die "the build failed. Resolve the error above and try again."
}

# The same, unless CINDERBOX_TEST_BINARY names a binary. CINDERBOX_TEST_STORE replaces the store.
set_up_for_tests() {
  if [[ ${CINDERBOX_TEST_BINARY:-} ]]; then
    binary=$(realpath -e "$CINDERBOX_TEST_BINARY") emulate=$(kvm_obstacle)
    [[ ! $emulate ]] || install_emulator
  else
    set_up
  fi
  store=$(realpath -m "${CINDERBOX_TEST_STORE:-$store}")
}

# Puts kernel and default image into the scripts' own store. What it reports matters only when it is slow or fails.
set_up_store() {
  mkdir -p "${store%/*}"
  CINDERBOX_HOME=$store flock "$cache/store.lock" "$binary" setup </dev/null >/dev/null ||
    die "'cinderbox setup' failed. Resolve the error above and try again."
}

# Two emulated hosts have to fit into this machine at once.
emulator_memory() {
  awk '/^MemTotal:/ { size = int($2 / 1024 * 0.4); print (size < 6144 ? size : 6144) "M" }' /proc/meminfo
}

# Sets the array `launcher` to the words that run a command where KVM works. Call set_up first.
make_launcher() {
  local name program path=$PATH inside=/run/cinderbox temporary=${TMPDIR:-/tmp}
  set_up_store
  if [[ ! $emulate ]]; then
    launcher=(env "PATH=${binary%/*}:$PATH" "CINDERBOX_HOME=$store")
    return
  fi
  say "$emulate, so this runs in an emulated host, 10 to 40 times slower."
  # Binary and store go where every user can reach them, which a home folder is not.
  if [[ $host_cpu == intel ]]; then
    # Its clock always counts instructions.
    launcher=("$repo/emulator/intel" --copy "$binary" "$inside/bin/cinderbox" --copy "$store" "$inside/stores/default")
    path=/bin
  else
    launcher=("$repo/emulator/host" --memory "${CINDERBOX_EMULATOR_MEMORY:-$(emulator_memory)}" ${host_cpu:+--parallel}
      --read / --write "$temporary" --chdir "$PWD" --ram "$binary" "$inside/bin/cinderbox")
    if [[ $counted ]]; then
      # The counted clock leaps whenever the emulated host waits for a file.
      launcher+=(--counted "$counted_stores" "${store%/*}" "$inside/stores")
      # Each named sandbox's record has it.
      [[ ! -f /etc/machine-id || -L /etc/machine-id ]] || launcher+=(--ram /etc/machine-id /etc/machine-id)
      if program=$(type -P -- "$counted") && [[ $counted != cinderbox ]]; then
        program=$(realpath "$program")
        launcher+=(--ram "$program" "$program")
      fi
    else
      launcher+=(--disk "${store%/*}" "$inside/stores")
    fi
  fi
  launcher+=(--deadline "${CINDERBOX_EMULATOR_DEADLINE:-3600}" --linux "${host_linux:-6.12}")
  for name in $(compgen -e); do
    case $name in
      CINDERBOX_* | RUST_* | TERM | HOME | XDG_CACHE_HOME | LANG) launcher+=(--env "$name=${!name}") ;;
      TMPDIR) [[ $host_cpu == intel ]] || launcher+=(--env "$name=${!name}") ;;
    esac
  done
  # A guest there answers 10 to 40 times more slowly.
  [[ ${CINDERBOX_START_TIMEOUT:-} ]] || launcher+=(--env CINDERBOX_START_TIMEOUT=150)
  launcher+=(--env "PATH=$inside/bin:$path" --env "CINDERBOX_HOME=$inside/stores/default" --)
}

# Builds a test target of cinderbox-tests and prints the program's path.
build_tests() {
  cargo_here test --locked --workspace --test "$1" --no-run --message-format=json-render-diagnostics |
    sed -n '/"kind":\["test"\]/s/.*"executable":"\([^"]*\)".*/\1/p'
}

# Runs program $1 once for each of up to $2 shares of the tests that the other arguments select.
# The shares run at once. Their output is shown one after the other, and kept in $logs.
run_shares() {
  local program=$1 count=$2 argument share index failed=0 names=() options=() mine=() pids=()
  shift 2
  mapfile -t names < <("$program" --list "$@" | sed -n 's/: test$//p')
  for argument; do
    case $argument in
      --ignored | --include-ignored | --nocapture | --no-capture | --show-output) options+=("$argument") ;;
    esac
  done
  ((count <= ${#names[@]})) || count=${#names[@]}
  for ((share = 0; share < count; share++)); do
    mine=()
    for ((index = share; index < ${#names[@]}; index += count)); do mine+=("${names[index]}"); done
    : >"$logs/$share"
    setpriv --pdeathsig TERM "${launcher[@]}" "$program" --exact --test-threads=1 "${options[@]}" "${mine[@]}" \
      </dev/null >>"$logs/$share" 2>&1 &
    pids+=($!)
  done
  for share in "${!pids[@]}"; do
    echo "Emulated host $((share + 1)) of $count:"
    setpriv --pdeathsig TERM tail -n +1 -f -s 0.2 --pid "${pids[share]}" "$logs/$share"
    wait "${pids[share]}" || failed=1
  done
  return "$failed"
}

# Runs a test target of cinderbox-tests on real guests. Call set_up first.
# usage: run_on_guests TARGET [LIBTEST ARGUMENT]...
run_on_guests() {
  local program shares=1
  if ! program=$(build_tests "$1") || [[ ! -x $program ]]; then
    die "the tests in '$1' did not build. Resolve the error above and try again."
  fi
  shift
  if [[ ! $emulate ]] && ! unshare --map-root-user --mount true 2>/dev/null; then
    die "the tests need user namespaces. On Ubuntu, allow them until the next boot: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0"
  fi
  # Where Cargo would start them.
  cd "$repo/tests" || exit
  case " $* " in *" --list "* | *" --help "*) exec "$program" "$@" ;; esac
  make_launcher
  logs=$(mktemp -d)
  trap 'rm -rf "$logs"' EXIT
  if [[ $emulate ]]; then
    # Most emulated hosts have one CPU, so it takes two of them to use two cores.
    if [[ $host_cpu != parallel ]] && (($(nproc) > 1)); then shares=2; fi
    run_shares "$program" "$shares" "$@" || exit
  else
    "${launcher[@]}" "$program" --color=never "$@" </dev/null | tee "$logs/0" || exit
  fi
  grep -qrE '^test result: ok\. [1-9]' "$logs" || die "no test ran. To see their names, pass --list."
}
