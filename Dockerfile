# crosskern with every toolchain. The steps are those of `make demo`; the image itself has not been built or tested.
FROM debian:12-slim

COPY toolchains/install.sh /tmp/install.sh
RUN /tmp/install.sh python3-venv && rm -rf /var/lib/apt/lists/*

COPY . /tmp/crosskern
RUN python3 -m venv /opt/crosskern && /opt/crosskern/bin/pip install --no-cache-dir '/tmp/crosskern[hexagon,references]'

ENV PATH=/opt/crosskern/bin:$PATH
# The first link for Hexagon builds a C library, which takes over a minute. The image keeps it.
RUN crosskern doctor -t hexagon-hvx
WORKDIR /suites
CMD ["crosskern", "doctor"]
