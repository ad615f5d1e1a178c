# What .dockerignore keeps out, what it lets back in, and the forms of COPY's sources.
FROM base-busybox
COPY . /all
COPY src/*.c docs/keep.m? /picked/
COPY ["with space.txt", "/spaced name/"]
COPY src /merged
COPY docs /merged
COPY ./src/../README.md /renamed.md
