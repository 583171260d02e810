# crosskern with every toolchain. The steps are those of `make demo`; the image itself has not been built or tested.
FROM debian:12-slim

COPY toolchains/install.sh /tmp/install.sh
RUN /tmp/install.sh python3-venv && rm -rf /var/lib/apt/lists/*

COPY . /tmp/crosskern
RUN python3 -m venv /opt/crosskern && /opt/crosskern/bin/pip install --no-cache-dir '/tmp/crosskern[references,zig]'

ENV PATH=/opt/crosskern/bin:$PATH
# Zig's first link for a target builds a C library, which takes about a minute. The image keeps them.
RUN crosskern doctor -t hexagon-hvx -t riscv64-rvv -t wasm-simd128
WORKDIR /suites
CMD ["crosskern", "doctor"]
