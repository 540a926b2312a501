# One image for the operator and the agent, for amd64 and arm64:
#   docker build --tag localhost/moorline:0.2.0 .
FROM rust:1.95-slim-trixie AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /built

FROM debian:trixie-slim AS plugins
RUN apt-get update && apt-get install --yes --no-install-recommends containernetworking-plugins

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates iptables nftables \
    && rm -rf /var/lib/apt/lists/*
COPY --from=plugins /usr/lib/cni/bridge /usr/lib/cni/host-local /usr/lib/cni/loopback /usr/lib/cni/portmap /usr/lib/moorline/cni/
COPY --from=build /built/bin/moorline /usr/local/bin/moorline
LABEL org.opencontainers.image.title=Moorline org.opencontainers.image.licenses="Apache-2.0 AND MPL-2.0"
# The agent's pods ask for root themselves.
USER 65532:65532
ENTRYPOINT ["moorline"]
