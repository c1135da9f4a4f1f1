# The binary runs on the C library of TOOLS_IMAGE, which must be no older than that of BUILD_IMAGE.
ARG BUILD_IMAGE=rust:1.95-slim-bookworm
ARG TOOLS_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --package proxyshift

FROM ${TOOLS_IMAGE} AS tools
RUN apt-get update \
 && apt-get install --yes --no-install-recommends iptables netbase
COPY deploy/image/assemble.sh /assemble.sh
COPY --from=build /src/target/release/proxyshift /usr/bin/proxyshift
RUN /assemble.sh /image

FROM scratch
COPY --from=tools /image /
COPY LICENSE /usr/share/doc/proxyshift/LICENSE
LABEL org.opencontainers.image.title="proxyshift" \
      org.opencontainers.image.description="Node agent for moving kube-proxy between modes"
ENV PATH=/usr/sbin:/usr/bin
EXPOSE 19249
ENTRYPOINT ["/usr/bin/proxyshift"]
CMD ["agent"]
