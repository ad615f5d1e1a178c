# A Python service: its requirements first, so that a change to the code does not install them again.
FROM base-debian
ARG MIRROR
ENV PYTHONUNBUFFERED=1 \
    PIP_INDEX_URL=${MIRROR}/pypi \
    PIP_TRUSTED_HOST=host.cinderbox.internal \
    PIP_DISABLE_PIP_VERSION_CHECK=on

WORKDIR /usr/src/app
COPY requirements.txt ./
RUN pip install --no-cache-dir -r requirements.txt
COPY . .

EXPOSE 8000/tcp
STOPSIGNAL SIGINT
HEALTHCHECK --interval=30s CMD curl -f http://localhost:8000/ || exit 1
CMD [ "python3", "./app.py" ]
