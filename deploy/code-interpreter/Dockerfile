# A fuller image for `run_code`. The SDKs ask for it by this name:
#
#   cinderbox build -t code-interpreter-v1 --policy deploy/code-interpreter/policy.toml deploy/code-interpreter
#
# The interpreter is not in it. cinderbox brings that, and uses IPython, Node and TypeScript where it finds them.
FROM default

# A default image that was pulled, rather than built, lacks some of the first five.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bash curl iproute2 procps sudo nodejs node-typescript npm \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/*

# pip compiles what it installs, which each fresh sandbox would otherwise do again.
RUN python3 -m pip install --no-cache-dir --disable-pip-version-check --root-user-action ignore --compile \
        ipython==9.19.1 matplotlib==3.11.2 numpy==2.4.6 pandas==3.1.2 pillow==13.0.0

# matplotlib's first import lists the fonts, and keeps that list in the user's home.
RUN python3 -c 'import matplotlib.font_manager'
USER user
WORKDIR /home/user
RUN python3 -c 'import matplotlib.font_manager'
