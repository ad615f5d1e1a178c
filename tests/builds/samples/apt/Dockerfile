# Real packages, whose scripts add a group, a set-group-ID program and alternatives.
FROM base-debian
LABEL org.opencontainers.image.title="apt sample" maintainer="nobody@example.org"
ARG MIRROR
ARG DEBIAN_FRONTEND=noninteractive

RUN set -eux; \
    echo "deb [trusted=yes] $MIRROR/debian ./" > /etc/apt/sources.list; \
    apt-get update; \
    apt-get install -y --no-install-recommends \
        acl \
        attr \
        # A comment may stand inside a continued line.
        cron \
        ed \
        libcap2-bin \
        tree \
    ; \
    rm -rf /var/lib/apt/lists/*

COPY --chmod=644 nightly /etc/cron.d/
RUN setcap cap_net_bind_service=+ep /usr/bin/tree \
 && setfattr -n user.origin -v sample /etc/cron.d/nightly \
 && apt-get purge -y attr
CMD ["getcap", "/usr/bin/tree"]
