# What a board is asked to do, in POSIX sh. It arrives on stdin, with $workdir set and one call after it.
#
#   $workdir/.crosskern/files/SHA256            runners and libraries; ID.part while one is on its way
#   $workdir/.crosskern/holds/ID/               a claim to the board, and the working folder of its programs
#
# An ID is BOOT.PID.START and names one process for good, so a claim whose holder has died is known for one.

export LC_ALL=C
unset CDPATH GREP_OPTIONS QUOTING_STYLE TIME_STYLE BLOCK_SIZE LS_BLOCK_SIZE
root=${workdir:-$HOME}/.crosskern
{ read -r boot </proc/sys/kernel/random/boot_id; } 2>/dev/null || boot=boot

identify() {
  { read -r stat <"/proc/$1/stat"; } 2>/dev/null || return
  set -- "$1" ${stat##*) }
  [ "$2" != Z ] && identity=$boot.$1.${21}
}

is_alive() {
  pid=${1#*.}
  identify "${pid%.*}" && [ "$identity" = "$1" ]
}

# Ends a claim and all that was started under it. The ID is in each program's path and in its environment.
discard() {
  for _ in 1 2 3 4 5; do
    marked=$(grep -ls "hold[s]/$1/[.][.]" /proc/[0-9]*/cmdline /proc/[0-9]*/environ) || [ -n "$marked" ] || break
    for file in $marked; do
      file=${file%/*}
      kill -9 "${file#/proc/}" 2>/dev/null
    done
  done
  chmod -R u+rwx "holds/$1"
  rm -rf "holds/$1" "files/$1.part"
}

# Sets $rival to a live claim other than $1. Those of another boot may be another board's, if the folder is shared.
find_rival() {
  for rival in holds/"$boot".*; do
    [ "$rival" != "holds/$1" ] && is_alive "${rival#holds/}" && return
  done
  return 1
}

# Claims first and looks for rivals second, so two who come at once may both give way, but never both stay.
# It stays until stdin ends, or until no line has come for $2 seconds.
hold() {
  mkdir -p "$root/files" "$root/holds" && cd "$root" && identify $$ || exit
  id=$identity
  for claim in holds/"$boot".*; do
    [ ! -d "$claim" ] || is_alive "${claim#holds/}" || discard "${claim#holds/}" 2>/dev/null
  done
  # $! is for a timer that has just been started, since a signal may come before $timer is set.
  trap 'kill -9 $reader $timer $! 2>/dev/null; discard "$id"' EXIT
  trap exit HUP INT TERM PIPE
  trap : USR1
  mkdir "holds/$id" || exit
  if find_rival "$id"; then
    rmdir "holds/$id" && trap - EXIT
    echo "busy $(cat "$rival/owner" 2>/dev/null)"
    exit
  fi
  exec 2>/dev/null 3<&0
  printf '%s\n' "$1" >"holds/$id/owner"
  for claim in $(find holds/* -prune -type d -name '*-*.[0-9]*.[0-9]*' ! -name "$boot.*" -mtime +0); do
    rm -rf "$claim" "files/${claim#holds/}.part"
  done
  echo "held $id"
  { trap '' PIPE; while read -r _ && kill -USR1 $$; do echo; done; kill $$; } <&3 &
  reader=$!
  while sleep "$2" >/dev/null & timer=$!; wait $timer; [ $? -gt 128 ]; do kill -9 $timer; done
}

# Changes nothing, and needs no hold.
describe() {
  echo "machine $(uname -m)"
  echo "features $(grep -E '^(flags|Features)' /proc/cpuinfo | head -n 1)$(grep -qE '^isa.*rv64[a-y]*v' /proc/cpuinfo && echo ' v')"
  echo "folder $root"
  echo "space $({ df -Pk "$root" || df -Pk "${root%/*}/"; } 2>/dev/null | tail -n 1)"
  for claim in "$root/holds/$boot".*; do
    is_alive "${claim##*/}" && echo "holder $(cat "$claim/owner" 2>/dev/null)"
  done
  return 0
}

# What follows runs under the hold $1.
enter() {
  cd "$root/holds/$1" || exit
  export CROSSKERN_HOLD="holds/$1/.."
}

fingerprint() {
  set -- $({ sha256sum <"$1" || md5sum <"$1" || wc -c <"$1"; } 2>/dev/null)
  echo "$1"
}

# The rest of the arguments are the files that are about to be used.
survey() {
  describe
  enter "$1"
  shift
  : >empty && chmod +x empty || exit
  ./empty 2>/dev/null || echo "noexec yes"
  cd ../../files || exit
  for name; do
    [ -f "$name" ] && touch "$name" && echo "$name $(fingerprint "$name")"
  done
  echo "files" $(ls -lntr | while read -r _ _ _ _ size rest; do echo "${rest##* }:$size"; done)
}

remove() {
  enter "$1"
  shift
  cd ../../files && rm -f "$@"
}

# Stores stdin as $2 if its fingerprint is among $3. To `cat`, a cut connection looks like the end of the file.
receive() {
  enter "$1"
  part=../../files/$1.part
  if cat >"$part"; then
    case " $3 " in
      *" $(fingerprint "$part") "*) chmod +x "$part" && mv -f "$part" "../../files/$2" && exit ;;
      *) echo "it arrived damaged" >&2 ;;
    esac
  fi
  rm -f "$part"
  exit 1
}

launch() {
  enter "$1"
  shift
  ulimit -c 0
  "$@"
}
