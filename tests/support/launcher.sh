#!/bin/sh
# CMake's compiler launcher for the tests. It saves time, and changes nothing in the code that is written.
export LD_PRELOAD="$TESTS_ALLOCATOR" # GCC takes less time with tcmalloc
command=$*
case $command in
  *zig*) exec "$@" ;;
  */runner/main.cpp) CCACHE_BASEDIR=/ CCACHE_NODIRECT=1 exec $TESTS_CCACHE "$@" ;; # most models have the same
  */src/*-any/model.cpp) exec "$@" ;; # it has no intrinsics
  /usr/bin/*/src/a[ar]*-*/model.cpp) simd=neon.h ;;
  /usr/bin/*/src/x86-*/model.cpp) simd=x86.h ;;
  *) exec "$@" ;;
esac

# GCC takes longer to read the intrinsics than to compile a small network, so they are precompiled for each set of flags.
flags=${command%% -MD *}
header=$TESTS_HEADERS/$(echo "$flags" | cksum | tr -d ' ').h
if [ ! -e "$header.gch" ]; then
  sed '/#pragma once/d; /#define CROSSKERN_LANES\|^namespace {/,$d' "${0%/*}/../../templates/simd/$simd" >"$header.$$.h"
  $flags -x c++-header "$header.$$.h" -o "$header.$$" && cp "$header.$$.h" "$header" && mv "$header.$$" "$header.gch"
fi
exec "$@" -include "$header"
