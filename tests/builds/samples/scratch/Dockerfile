# One static program and an account for it, with no shell and no C library.
FROM base-busybox AS build
RUN mkdir -p /out/etc /out/data && grep nobody /etc/passwd > /out/etc/passwd && chown 65534:65534 /out/data

FROM scratch
COPY --from=build /out/ /
COPY --from=build /bin/busybox /app/cat
COPY greeting /data/
USER nobody
WORKDIR /data
ENTRYPOINT ["/app/cat"]
CMD ["greeting"]
