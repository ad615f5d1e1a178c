# The environment of tests/builds/tasks: a real project, installed in place so that a patch takes effect.
FROM base-debian
ARG MIRROR
ARG PIP_INDEX_URL=$MIRROR/pypi
ARG PIP_TRUSTED_HOST=host.cinderbox.internal
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

ADD cachetools-5.5.2.tar.gz /usr/src/
RUN mv /usr/src/cachetools-5.5.2 /app && chown -R user:user /app
WORKDIR /app
RUN pip install pytest==8.3.5 && pip install --no-build-isolation --editable .
COPY --chmod=755 task.sh ./
USER user
