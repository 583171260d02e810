#!/bin/sh
# Installs what is missing of the compilers and emulators for every target, of OpenSSH's client, and of any Debian
# packages named as arguments. It uses sudo only if it has something to install and is not root. The compiler for
# Hexagon, RISC-V and WebAssembly is a Python package, which comes with crosskern's extra `zig`.
#
# Exits 3, after naming what it left out, when it cannot install.
set -eu

missing=""
need() { # a program, and the package that has it
  command -v "$1" >/dev/null 2>&1 || missing="$missing $2"
}

need c++ g++
need qemu-arm qemu-user  # it has the other processors' too
need arm-linux-gnueabihf-g++ g++-arm-linux-gnueabihf
[ "$(uname -m)" = aarch64 ] || need aarch64-linux-gnu-g++ g++-aarch64-linux-gnu
[ "$(uname -m)" = x86_64 ] || need x86_64-linux-gnu-g++ g++-x86-64-linux-gnu
need arm-none-eabi-g++ "gcc-arm-none-eabi libnewlib-arm-none-eabi"
need qemu-system-arm qemu-system-arm
need node nodejs
need ssh openssh-client  # it reads the SSH settings for boards
for package in "$@"; do
  dpkg-query --show --showformat='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

give_up() {
  echo "Left out, because $1:$missing" >&2
  echo "To add them, run as root: apt-get install --no-install-recommends$missing" >&2
  exit 3
}

command -v apt-get >/dev/null 2>&1 || give_up "this system has no apt-get"
as_root=""
if [ "$(id -u)" != 0 ]; then
  as_root=sudo
  [ -t 0 ] || as_root="sudo --non-interactive"
  command -v sudo >/dev/null 2>&1 && $as_root true || give_up "you may not install packages"
fi

echo "Installing$missing"
# One unreachable repository need not stop the rest.
$as_root apt-get update -qq || true
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing ||
  give_up "apt-get failed"

# The tests start servers of their own, on loopback. Debian would also leave one listening on every interface.
case "$missing" in *openssh-server*)
  for unit in ssh.socket ssh.service; do $as_root systemctl disable --now $unit >/dev/null 2>&1 || true; done
esac
