# One image for the operator and the agent, for amd64 and arm64. `make image` builds the same image without Docker.
#   docker build --tag localhost/moorline:0.2.0 .
FROM --platform=$BUILDPLATFORM rust:1.95-slim-trixie AS build
RUN apt-get update && apt-get install --yes --no-install-recommends binutils dpkg-dev mmdebstrap python3-venv
RUN rustup target add x86_64-unknown-linux-gnu aarch64-unknown-linux-gnu
WORKDIR /source
COPY . .
ARG TARGETARCH
RUN scripts/image/contents.sh "$TARGETARCH" /contents

# `make image` runs this stage too, so add files in contents.sh and not here.
FROM scratch
COPY --from=build /contents /
LABEL org.opencontainers.image.title=Moorline org.opencontainers.image.licenses="Apache-2.0 AND MPL-2.0"
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin
# The agent's pods ask for root themselves.
USER 65532:65532
ENTRYPOINT ["moorline"]
