# From the repository's root: docker build --file deploy/Dockerfile --tag tailwise .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --locked --release --package tailwise \
    && install --strip target/release/tailwise /usr/local/bin/tailwise \
    && deploy/notices >THIRD-PARTY-NOTICES

FROM debian:bookworm-slim
# The roots for https backends and for tokenizer downloads.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /usr/local/bin/tailwise /usr/local/bin/
COPY --from=build /src/THIRD-PARTY-NOTICES /usr/share/doc/tailwise/
COPY LICENSE /usr/share/doc/tailwise/
# A new volume takes the owner of the folder that it covers.
RUN useradd --uid 10001 --user-group --no-log-init --home-dir /var/lib/tailwise tailwise \
    && install --directory --mode 700 --owner tailwise --group tailwise /var/lib/tailwise
# Kubernetes can check runAsNonRoot only against a number.
USER 10001:10001
WORKDIR /var/lib/tailwise
# Or drains, stops and the journal would end with the container.
VOLUME /var/lib/tailwise
EXPOSE 8099 8098
ENTRYPOINT ["tailwise"]
CMD ["serve", "--config", "/etc/tailwise/tailwise.toml", "--data-dir", "/var/lib/tailwise"]
