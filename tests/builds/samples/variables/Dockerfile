# How ARG, ENV, SHELL, WORKDIR, ENTRYPOINT and CMD combine.
ARG VERSION=1.0
ARG ONLY_GLOBAL=hidden
FROM base-busybox AS parent
ARG VERSION
ARG EMPTY=
ARG GIVEN=default
ARG SHADOWED=argument
ENV SHADOWED=variable
ENV OLD_STYLE two words
ENV A=1 B="quoted $VERSION" C='single $VERSION' D=escaped\ space E=\$A
ENV A=2 BEFORE=$A
ENV FALLBACK=${EMPTY:-fallback} ALTERNATIVE=${GIVEN:+alternative} UNSET=${ONLY_GLOBAL}
ENV PATH=/opt/v${VERSION}/bin:$PATH
WORKDIR /opt
WORKDIR v${VERSION}/../v$VERSION/work
RUN printf '%s\n' "$VERSION" "${EMPTY-unset}" "$GIVEN" "$SHADOWED" "${ONLY_GLOBAL-unset}" "$B" "$C" "$PWD" > seen
RUN ["touch", "$VERSION"]
SHELL ["/bin/env", "VIA=shell", "/bin/sh", "-o", "pipefail", "-c"]
run false | true || echo "$VIA has pipefail" > shell
CMD ["dropped", "by", "a", "later", "entry", "point"]

FROM parent
RUN echo "$VIA $A" > inherited
SHELL ["/bin/sh", "-c"]
ENTRYPOINT echo "$OLD_STYLE" "$(pwd)"
