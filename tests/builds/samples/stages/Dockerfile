# Stages that are named, numbered, inherited, unused and left out by --target.
ARG FLAVOUR=debug

FROM base-busybox AS common
ENV PREFIX=/opt/tool
WORKDIR /src
COPY src/ ./

FROM common AS build-debug
RUN echo "this stage is not needed" && false

FROM common as build-release
RUN mkdir -p out/bin out/share/empty && cat *.part > out/bin/tool && chmod 750 out/bin/tool \
 && ln -s tool out/bin/alias && chown -R 12:34 out/share

FROM build-${FLAVOUR} AS built

FROM base-busybox AS docs
RUN mkdir /docs && seq 3 | while read n; do echo "page $n" > /docs/$n.txt; done && echo draft > /docs/draft.md

FROM common AS final
ARG FLAVOUR
COPY --from=built /src/out $PREFIX
COPY --from=docs /docs/*.txt $PREFIX/doc/
COPY --from=0 /src/1.part /first
COPY --from=base-busybox /etc/group /etc/group.orig
RUN rm -r /src/* && echo "$FLAVOUR" > flavour
CMD ["/opt/tool/bin/alias"]

FROM final AS test
RUN false
