# A virtual environment is filled in one stage, and copied into another that runs it as a user.
ARG BASE=base-debian

FROM ${BASE} AS base
ENV VIRTUAL_ENV=/opt/venv
ENV PATH="$VIRTUAL_ENV/bin:$PATH"

FROM base AS builder
ARG MIRROR
RUN python3 -m venv --without-pip $VIRTUAL_ENV
RUN --mount=type=cache,target=/var/cache/pip \
    --mount=type=bind,source=requirements.txt,target=/tmp/requirements.txt \
    /usr/bin/pip --python $VIRTUAL_ENV/bin/python install --cache-dir /var/cache/pip \
        --index-url $MIRROR/pypi --trusted-host host.cinderbox.internal -r /tmp/requirements.txt

FROM base AS runtime
RUN groupadd --gid 10001 app && useradd --uid 10001 --gid app --create-home --no-log-init app
COPY --from=builder --chown=app:app $VIRTUAL_ENV $VIRTUAL_ENV
USER app
WORKDIR /home/app
COPY --chown=app table.txt .
ENTRYPOINT ["tabulate", "--format", "plain"]
CMD ["table.txt"]
